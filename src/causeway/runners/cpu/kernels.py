"""The build of the C++ library that suits this CPU."""

import importlib.util
import os
from types import ModuleType

from causeway.base.errors import LoadError, UnsupportedError, first_line


def _import(instruction_set: str) -> ModuleType:
    try:
        return importlib.import_module(f"{__package__}._{instruction_set}")
    except ModuleNotFoundError:
        raise UnsupportedError(
            "Causeway was installed without its kernels (reinstall it with GCC or Clang present)"
        ) from None
    except ImportError as error:  # built against a newer C++ library, for one
        raise UnsupportedError(
            f"its kernels cannot be imported ({first_line(error)}; reinstall Causeway from source)"
        ) from None


def instruction_sets() -> list[str]:
    """Those that were built and that this CPU can run, fastest first."""
    runnable = _import("portable").instruction_sets()
    return [name for name in runnable if importlib.util.find_spec(f"{__package__}._{name}")]


def load_kernels() -> tuple[str, ModuleType]:
    available = instruction_sets()
    chosen = os.environ.get("CAUSEWAY_ISA") or available[0]
    if chosen not in available:
        raise LoadError(
            f"CAUSEWAY_ISA must be one that this CPU has ({', '.join(available)}), got {chosen!r}"
        )
    return chosen, _import(chosen)
