"""One request: its parameters, their defaults, and its replies as they arrive."""
