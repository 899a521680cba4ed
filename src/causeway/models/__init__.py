"""A `Program` for each model family: the operations that compute it. It belongs to no runner."""
