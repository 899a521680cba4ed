"""The one place where kernels are launched, so that tests can count, record and compile them."""

from typing import Any


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    kernel[grid](*arguments, **constants, enable_fp_fusion=True)
