"""A request: its parameters, where their defaults come from, and its replies as they arrive."""
