"""Users' files and data sets, read into prompts."""
