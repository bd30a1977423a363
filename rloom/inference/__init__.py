"""What the jobs that train nothing share, and the work of `rloom score` and `rloom sample`."""
