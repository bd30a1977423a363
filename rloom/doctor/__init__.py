"""The parts of `rloom doctor` that run without Ray: its list of checks, their results, and the local checks."""
