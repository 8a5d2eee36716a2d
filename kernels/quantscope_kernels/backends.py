"""Which implementation runs: the tensor's device decides, unless `use_backend` says otherwise."""

from __future__ import annotations

import functools
import importlib
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Protocol, cast

from quantscope_kernels.errors import FallbackWarning, QuantscopeError

if TYPE_CHECKING:
    from torch import Tensor, dtype

    from quantscope_kernels.layout import Packed, Rounding


class Backend(Protocol):
    """A module with the three operations. `ops` hands it tensors that are checked, contiguous and not empty.

    The torch back end reads every layout. The others get MXFP4 only.
    """

    def describe(self) -> str: ...
    def linear(self, x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor: ...
    def dequantize(self, weight: Packed, dtype: dtype) -> Tensor: ...
    def fake_quantize(self, x: Tensor, rounding: Rounding, scale: Tensor | None, zero: Tensor | None) -> Tensor: ...


_MODULES = {"native": "cpu.native", "torch": "cpu.fallback", "triton": "gpu.launch"}
_REMEDIES = {
    "native": "Install a C++ compiler and Python's headers, then reinstall quantscope.",
    "triton": "ROCm and CUDA builds of torch bring Triton with them; otherwise install quantscope's `triton` extra.",
}
_forced: ContextVar[str | None] = ContextVar("quantscope_backend", default=None)


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run every kernel in this block, in this thread, on `"native"` (C++), `"triton"` or `"torch"`.

    A back end that is missing is an error. Formats that have no tuned kernel run on torch under any name.
    """
    if name not in _MODULES:
        raise QuantscopeError(f"Unknown back end {name!r}. Choose from {', '.join(_MODULES)}.")
    _load(name)
    token = _forced.set(name)
    try:
        yield
    finally:
        _forced.reset(token)


def backend_for(tensor: Tensor) -> Backend:
    name = _forced.get()
    if name is None:
        return _preferred("native" if tensor.is_cpu else "triton" if tensor.is_cuda else "torch")
    if name == "native" and not tensor.is_cpu:
        raise QuantscopeError(f"The native back end runs on the CPU, but the tensor is on {tensor.device}.")
    return _load(name)


def torch_backend() -> Backend:
    return _load("torch")


def untuned_backend() -> Backend:
    """For a fused multiply in a format that only torch reads."""
    return torch_backend() if _forced.get() == "torch" else _torch_with_warning()


@functools.cache
def _torch_with_warning() -> Backend:
    message = 'Only MXFP4 has tuned kernels. In other formats dequant="runtime" expands a tile at a time in plain torch'
    warnings.warn(f'{message}, which is much slower than dequant="load".', FallbackWarning, stacklevel=2)
    return torch_backend()


@functools.cache
def _load(name: str) -> Backend:
    try:
        return cast(Backend, importlib.import_module(f"quantscope_kernels.{_MODULES[name]}"))
    except ImportError as error:
        remedy = _REMEDIES.get(name, "")
        raise QuantscopeError(f"quantscope's {name} kernels are not available ({error}). {remedy}") from error


@functools.cache
def _preferred(name: str) -> Backend:
    """The back end, or else torch with a warning. Being cached, it warns once."""
    try:
        return _load(name)
    except QuantscopeError as error:
        warnings.warn(f"{error} Until then a much slower torch fallback is used.", FallbackWarning, stacklevel=2)
        return _load("torch")
