"""A run's folder, logs and training state, and resuming from them."""
