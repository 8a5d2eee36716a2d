"""The three operations on the layout in `mxfp4`: checked, dispatched, differentiable and traceable.

A call through torch's dispatcher costs more than a small layer's whole multiply. So the registered operators are
used only where autograd or the compiler needs them, and other calls go straight to the back end.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from quantscope_kernels.backends import backend_for
from quantscope_kernels.errors import QuantscopeError
from quantscope_kernels.mxfp4 import BLOCK, BLOCK_BYTES

DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def linear(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias` for x [..., K], accumulated in float32 and rounded once to x's dtype."""
    if _is_watched(x) or (bias is not None and _is_watched(bias)):
        return _linear_op(x, codes, scales, bias)
    return _linear(x, codes, scales, bias)


def dequantize(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """The weight [N, K], computed in float32 and rounded once."""
    return (_dequantize_op if is_compiling() else _dequantize)(codes, scales, dtype)


def fake_quantize(x: Tensor, carry: int) -> Tensor:
    """Round x [..., K] to MXFP4 and back, under the scale rule `carry` (see `rounding.scale_bytes`).

    A block that holds NaN or infinity becomes NaN. Gradients pass straight through.
    """
    return (_fake_quantize_op if _is_watched(x) else _fake_quantize)(x, carry)


def check_dtype(dtype: object) -> None:
    if dtype not in DTYPES:
        raise QuantscopeError(f"Expected torch.bfloat16, torch.float16 or torch.float32, but found {dtype!r}.")


def check_input(x: Tensor, width: int, device: torch.device) -> None:
    check_dtype(x.dtype)
    if x.ndim == 0 or x.shape[-1] != width or x.device != device:
        raise QuantscopeError(f"Expected an input [..., {width}] on {device}, but found {list(x.shape)} on {x.device}.")


def _is_watched(x: Tensor) -> bool:
    return (x.requires_grad and torch.is_grad_enabled()) or is_compiling()


def _weight_shape(codes: Tensor, scales: Tensor) -> tuple[int, int]:
    shape = scales.shape
    if (
        len(shape) != 2
        or codes.shape != (shape[0], shape[1] * BLOCK_BYTES)
        or codes.dtype is not torch.uint8
        or scales.dtype is not torch.uint8
        or codes.device != scales.device
    ):
        found = " and ".join(f"{t.dtype} {list(t.shape)} on {t.device}" for t in (codes, scales))
        raise QuantscopeError(f"Expected uint8 codes [N, K/2] and scales [N, K/32] on one device, but found {found}.")
    return shape[0], shape[1] * BLOCK


def _linear(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    n, k = _weight_shape(codes, scales)
    device = codes.device
    check_input(x, k, device)
    if bias is not None:
        if bias.shape != (n,) or bias.device != device:
            raise QuantscopeError(f"Expected a bias [{n}] on {device}, but found {list(bias.shape)} on {bias.device}.")
        bias = bias.to(x.dtype).contiguous()
    if n == 0 or x.numel() == 0:
        empty_sum = x.new_zeros((*x.shape[:-1], n))
        return empty_sum if bias is None else empty_sum + bias
    return backend_for(x).linear(x.contiguous(), codes.contiguous(), scales.contiguous(), bias)


def _dequantize(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    shape = _weight_shape(codes, scales)
    check_dtype(dtype)
    if 0 in shape:
        return codes.new_empty(shape, dtype=dtype)
    return backend_for(codes).dequantize(codes.contiguous(), scales.contiguous(), dtype)


def _fake_quantize(x: Tensor, carry: int) -> Tensor:
    check_dtype(x.dtype)
    if x.ndim == 0 or x.shape[-1] % BLOCK:
        raise QuantscopeError(f"MXFP4 needs a width that {BLOCK} divides, but the input has shape {list(x.shape)}.")
    return backend_for(x).fake_quantize(x.contiguous(), carry) if x.numel() else x.new_empty(x.shape)


def _save_weight(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:3])


def _linear_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    codes, scales = ctx.saved_tensors
    needs_x, needs_bias = ctx.needs_input_grad[0], any(ctx.needs_input_grad[3:])
    grad_x = grad @ _dequantize_op(codes, scales, grad.dtype) if needs_x else None
    return grad_x, None, None, grad.sum_to_size(len(codes)) if needs_bias else None


_linear_op = torch.library.custom_op("quantscope::mxfp4_linear", _linear, mutates_args=())
_linear_op.register_fake(lambda x, codes, scales, bias: x.new_empty((*x.shape[:-1], codes.shape[0])))
_linear_op.register_autograd(_linear_gradients, setup_context=_save_weight)

_dequantize_op = torch.library.custom_op("quantscope::mxfp4_dequantize", _dequantize, mutates_args=())
_dequantize_op.register_fake(lambda codes, _, dtype: codes.new_empty((codes.shape[0], 2 * codes.shape[1]), dtype=dtype))

_fake_quantize_op = torch.library.custom_op("quantscope::mxfp4_fake_quantize", _fake_quantize, mutates_args=())
_fake_quantize_op.register_fake(lambda x, carry: x.new_empty(x.shape))
_fake_quantize_op.register_autograd(lambda ctx, grad: (grad, None))
