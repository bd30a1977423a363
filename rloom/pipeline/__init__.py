"""Pipelines, which run several jobs from one file."""
