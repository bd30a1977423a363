"""The rloom library. Nothing in here imports Ray."""

__version__ = "0.1.0.dev0"
