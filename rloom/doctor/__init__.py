"""`rloom doctor`: its checks, their results, and all of them that runs without Ray."""
