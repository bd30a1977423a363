"""Drawing completions from a causal model."""
