"""The work of `rloom evaluate`: comparing systems on the same prompts."""
