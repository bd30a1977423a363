"""Loading models, and computing log-probs with them."""
