"""Tokenizers, and the conversion between text and tokens."""
