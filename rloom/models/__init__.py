"""Loading models, packing their inputs, and computing log-probs and scores with them."""
