"""The work of the jobs that train nothing: scoring, rejection sampling, and comparing policies."""
