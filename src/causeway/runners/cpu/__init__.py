"""The native runner on a CPU: C++ executes a model's `Program`."""
