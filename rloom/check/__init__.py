"""`rloom check`: what a job would read and learn, and what would stop it, without Ray or weights."""
