"""Weights that stay in their files while transformers loads a model.

transformers renames, ties, stacks and transposes a checkpoint's tensors by its own rules. Given
these, it does all that without reading a matrix, so each can later be packed as it is read.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from causeway.checkpoint import four_bit
from causeway.checkpoint.tensors import Tensor
from causeway.runners.torch.stored import DTYPES, Computed, read_whole

_aten = torch.ops.aten
_COPIES = (_aten.detach, _aten.alias, _aten.clone, _aten._to_copy)
_REARRANGEMENTS = (_aten.cat, _aten.stack, _aten._unsafe_view)


class Deferred(torch.Tensor):
    source: Tensor

    @staticmethod
    def __new__(cls, source: Tensor, dtype: torch.dtype | None = None) -> "Deferred":
        dtype = dtype or DTYPES.get(source.dtype, torch.float32)
        made: Deferred = torch.Tensor._make_wrapper_subclass(cls, source.shape, dtype=dtype)
        made.source = source
        return made

    def read(self) -> torch.Tensor:
        return read_whole(self.source).to(self.dtype)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return torch.nn.Parameter(self.read(), False)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        """A weight that is written to, as some adapters do, first turns into a plain tensor."""
        if args and isinstance(args[0], cls) and _may_write(func):
            plain = args[0].read()
            is_parameter = isinstance(args[0], torch.nn.Parameter)
            torch.utils.swap_tensors(
                args[0], torch.nn.Parameter(plain, False) if is_parameter else plain
            )
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        def run(replace: Callable[[Deferred], torch.Tensor]) -> Any:
            given, named = tree_map_only(cls, replace, (args, kwargs or {}))
            return func(*given, **named)

        if func.overloadpacket in _COPIES:
            return cls(args[0].source, (kwargs or {}).get("dtype") or args[0].dtype)
        inputs = [one for one in tree_leaves(args) if isinstance(one, torch.Tensor)]
        is_movement = func.is_view or func.overloadpacket in _REARRANGEMENTS
        if not (is_movement and all(isinstance(one, cls) for one in inputs)):
            return run(cls.read)
        shaped = run(lambda one: torch.empty(one.shape, dtype=one.dtype, device="meta"))
        kinds = {one.source.dtype for one in inputs}  # type: ignore[attr-defined]
        kind = kinds.pop() if len(kinds) == 1 else "F32"

        def deferred(index: int, result: torch.Tensor) -> Deferred:
            def compute() -> Any:
                return tree_leaves(run(lambda one: read_whole(one.source)))[index]

            stored = "BF16" if kind in four_bit.TABLES else kind
            return cls(Computed(stored, tuple(result.shape), compute), result.dtype)

        results = [deferred(*pair) for pair in enumerate(tree_leaves(shaped))]
        return results[0] if isinstance(shaped, torch.Tensor) else results


def _may_write(func: Any) -> bool:
    name = getattr(getattr(func, "__self__", None), "__name__", func.__name__)
    is_in_place = name.endswith("_") and not name.endswith(("__", "requires_grad_"))
    return is_in_place or name in ("data", "__setitem__")
