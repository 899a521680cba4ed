"""What clients send and expect, as functions from a body to an answer. No sockets, no FastAPI."""
