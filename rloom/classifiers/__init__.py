"""Sequence-classification models: loading them, and running them on packed or padded texts."""
