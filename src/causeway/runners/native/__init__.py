"""The native runner: a family lists a model's operations, and C++ runs the list."""
