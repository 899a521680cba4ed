"""Our weight formats under transformers' unchanged modules.

A `Packed` takes the place of a module's weight, and turns the products that it is used in into
calls of our kernels. If a model does anything else with it, it becomes a plain tensor again.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_map_only
from transformers.pytorch_utils import Conv1D

from causeway.checkpoint import tensors as stored
from causeway.checkpoint.formats.rounding import Rounding
from causeway.checkpoint.names import is_of_text, short_name
from causeway.runners.torch.stored import Computed, forget_computed
from causeway.runners.transformers.deferred import Deferred
from causeway.runners.transformers.kernels import Kernels, Product


class Matrices:
    """One matrix [outputs, inputs], or one for each expert. They are packed when first needed."""

    def __init__(self, make: Callable[[], Product], read: Callable[[], Tensor] | None) -> None:
        self._make: Callable[[], Product] | None = make
        self.read = read  # the weight before packing, while that is still to be had
        self.is_misused = False

    @functools.cached_property
    def product(self) -> Product:
        assert self._make is not None
        product, self._make = self._make(), None
        return product


class Packed(Tensor):
    matrices: Matrices
    is_transposed: bool  # its last two dimensions are [inputs, outputs]

    @staticmethod
    def __new__(cls, matrices: Matrices, shape: Any, is_transposed: bool, like: Tensor) -> "Packed":
        made: Packed = Tensor._make_wrapper_subclass(
            cls, shape, dtype=like.dtype, device=like.device
        )
        made.matrices, made.is_transposed = matrices, is_transposed
        return made

    def unpacked(self) -> Tensor:
        if self.matrices.read:
            return self.matrices.read().to(self.device, self.dtype)
        weights = self.matrices.product.unpacked().to(self.dtype)
        return (weights.mT if self.is_transposed else weights).reshape(self.shape)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return nn.Parameter(self.unpacked(), False)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            ours = _OURS.get(func)
            result = ours(*args, **kwargs) if ours else None
            return func(*args, **kwargs) if result is None else result

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is torch.ops.aten.detach.default:
            return cls(args[0].matrices, args[0].shape, args[0].is_transposed, args[0])
        if (result := func.decompose(*args, **(kwargs or {}))) is not NotImplemented:
            return result

        def misused(weight: Packed) -> Tensor:
            weight.matrices.is_misused = True
            return weight.unpacked()

        with torch.inference_mode(False):  # in which a weight could have no view
            given, named = tree_map_only(cls, misused, (args, kwargs or {}))
            return func(*given, **named)


def _product_of(weight: Any, is_transposed: bool) -> Product | None:
    fits = isinstance(weight, Packed) and weight.ndim == 2 and weight.is_transposed == is_transposed
    return weight.matrices.product if fits else None


def _linear(input: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor | None:
    product = _product_of(weight, False)
    return product.linear(input, bias) if product else None


def _matmul(x: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor | None:
    product = _product_of(weight, True) if bias is None or bias.shape == weight.shape[1:] else None
    return product.linear(x, bias) if product else None


def _embedding(ids: Tensor, weight: Any, *_: Any, max_norm: Any = None, **__: Any) -> Tensor | None:
    product = None if max_norm else _product_of(weight, False)
    return product.rows(ids.flatten()).view(*ids.shape, -1).to(weight.dtype) if product else None


def _transpose(weight: Packed) -> Tensor | None:
    flipped = Packed(weight.matrices, weight.shape[::-1], not weight.is_transposed, weight)
    return flipped if weight.ndim == 2 else None


def _index(weight: Any, index: Any) -> Tensor | None:
    """Take one expert's matrix, or one row of a table."""
    first, *rest = index if isinstance(index, tuple) else (index,)
    is_one = isinstance(first, int) or (isinstance(first, Tensor) and first.ndim == 0)
    if not (isinstance(weight, Packed) and is_one):
        return None
    if weight.ndim == 2:
        row = _embedding(torch.as_tensor(first, device=weight.device) % len(weight), weight)
        return None if row is None else row[tuple(rest)]
    expert = Matrices(lambda: weight.matrices.product.expert(int(first)), None)
    return None if rest else Packed(expert, weight.shape[1:], weight.is_transposed, weight)


# Each returns None if it is not the case that it knows.
_OURS: dict[Any, Callable[..., Tensor | None]] = {
    functional.linear: _linear,
    functional.embedding: _embedding,
    **dict.fromkeys([torch.matmul, Tensor.matmul, Tensor.__matmul__], _matmul),
    torch.addmm: lambda bias, x, weight: _matmul(x, weight, bias),
    **dict.fromkeys([Tensor.t, Tensor.T.__get__], _transpose),  # type: ignore[attr-defined]
    Tensor.__getitem__: _index,
}


def _places(model: nn.Module) -> Iterator[tuple[str, nn.Module, dict[str, Any], str]]:
    """Yield each weight and buffer: its module's name, the module, the dict it is in, its key."""
    for name, module in model.named_modules(remove_duplicate=False):
        for held in (module._parameters, module._buffers):
            yield from ((name, module, held, key) for key in held if held[key] is not None)


def pack(model: Any, kernels: Kernels, rounding: Rounding | None) -> None:
    """Move a model to its device, with a `Packed` for each matrix that our kernels can take."""
    like = torch.empty(0, dtype=kernels.dtype, device=kernels.device)
    head = model.get_output_embeddings()
    tables = {id(m.weight) for m in model.modules() if isinstance(m, nn.Embedding) or m is head}
    moved: dict[int, tuple[Tensor, Tensor]] = {}  # by the old tensor, which tied modules share
    for name, module, held, key in list(_places(model)):
        weight = held[key]
        if id(weight) in moved:
            held[key] = moved[id(weight)][1]
            continue
        is_matrix = key == "weight" and isinstance(module, nn.Linear | nn.Embedding | Conv1D)
        is_stack = weight.ndim == 3 and "expert" in type(module).__name__.lower()
        is_wanted = (is_matrix and kernels.packs_matrices) or is_stack
        if isinstance(weight, Packed):  # of a model that was handed over
            new: Tensor = weight
            weight.matrices.is_misused = False
        elif is_wanted and "lora_" not in name and key in module._parameters:
            is_transposed = isinstance(module, Conv1D) or getattr(module, "is_transposed", False)
            source = weight.source if isinstance(weight, Deferred) else Computed.of(weight)
            parts = source.unbind() if is_stack else [source]
            parts = [part.transposed() if is_transposed else part for part in parts]
            if rounding and is_matrix and id(weight) not in tables:
                parts = [rounding.apply(short_name(name).removesuffix(".base_layer"), parts[0])]
            matrices = _matrices(kernels, parts, id(weight) in tables, is_transposed, weight.shape)
            new = Packed(matrices, weight.shape, is_transposed, like)
        else:
            new = (weight.read() if isinstance(weight, Deferred) else weight).to(kernels.device)
        is_parameter = isinstance(weight, nn.Parameter)
        held[key] = nn.Parameter(new, False) if is_parameter else new
        moved[id(weight)] = (weight, held[key])


def _matrices(
    kernels: Kernels, parts: list[stored.Tensor], is_table: bool, is_transposed: bool, shape: Any
) -> Matrices:
    def read() -> Tensor:
        weights = torch.stack([torch.from_numpy(part.floats()) for part in parts])
        return (weights.mT if is_transposed else weights).reshape(shape)

    return Matrices(lambda: kernels.pack(parts, is_table), read)


def settle(model: Any) -> set[str]:
    """Finish packing, once the model has run and shown how it uses its weights.

    Return the names of the formats. The towers for other media are packed only if they ever run.
    """
    formats = set()
    plain: dict[Matrices, nn.Parameter] = {}
    for name, _, held, key in list(_places(model)):
        if isinstance(weight := held[key], Packed) and is_of_text(f"{name}."):
            if weight.matrices.is_misused:
                if weight.matrices not in plain:
                    plain[weight.matrices] = nn.Parameter(weight.unpacked(), False)
                held[key] = plain[weight.matrices]
            else:
                formats.add(weight.matrices.product.format)
                weight.matrices.read = None
    forget_computed()
    return formats
