"""What a user submits: one module per command, and the CLI."""
