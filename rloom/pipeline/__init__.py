"""Several jobs from one file."""
