"""Settings: the schema, and how files and flags become one."""
