"""The RLOO algorithm."""
