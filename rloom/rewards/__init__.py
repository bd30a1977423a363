"""Reward models, reward functions, and their mix into one score."""
