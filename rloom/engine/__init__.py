"""The ZeRO engine, its optimizer, and the micro-batches that feed it."""
