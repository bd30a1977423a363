"""Training a reward model on ranked responses."""
