"""Reinforcement learning on sampled completions."""
