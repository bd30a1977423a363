"""The GPU benchmark: rloom and TRL on random weights, within a deadline. See benchmarks/gpu/README.md."""
