"""Experiment trackers. Each client lives in a process of its own, where it can fail or hang and harm nothing."""
