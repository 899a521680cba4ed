"""The native runner on a CPU: C++ executes a model's `Program`."""

from causeway.runners.cpu.loading import load, plan

__all__ = ["load", "plan"]
