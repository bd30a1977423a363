"""The ZeRO engine, and what feeds it."""
