"""Checkpoints that load at any worker count and any ZeRO stage. Only `state` imports torch."""
