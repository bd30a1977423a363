"""Reward models, functions and servers, and their mix into one score."""
