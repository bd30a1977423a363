"""Ray plumbing that knows no RLHF."""
