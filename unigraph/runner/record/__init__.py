"""The calls that are watched: a warm-up, and a capture."""
