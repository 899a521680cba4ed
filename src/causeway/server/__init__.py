"""The HTTP server: a file for each protocol, over one gateway to the engine."""
