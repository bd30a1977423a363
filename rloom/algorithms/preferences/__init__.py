"""What reward models and DPO share: preference rows, their pairs, and their held-out scores."""
