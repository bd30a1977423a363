"""The config schema, and how YAML files and flags are loaded into it."""
