"""A linear layer on a quantized weight, in each of the three execution modes."""

import warnings
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from quantscope.errors import FallbackWarning, QuantscopeError, check_choice
from quantscope.formats.schemes import Scheme, get_scheme
from quantscope.formats.weight import QuantizedWeight, find_nan_scale
from quantscope_kernels import ops

MODES = ("runtime", "load", "unfused")


class QuantLinear(nn.Module):
    """`y = x @ weight.T + bias`, for x [..., in] in bfloat16, float16 or float32.

    `dequant` chooses what the layer holds and what each call does:

    - `"runtime"`: the packed weight, multiplied by a fused kernel.
    - `"load"`: the weight expanded once to `dtype`, and a dense multiply. The packed form is read again from its
      file when it is needed, or kept on the host if the weight was made in memory.
    - `"unfused"`: the packed weight, expanded whole on every call, as engines do without native support.

    `activations` names a scheme that inputs are rounded to first. `dtype` is that of the bias and the expanded
    weight: by default the bias's own, or bfloat16. `state_dict` is the packed form in every mode.
    """

    codes: Tensor
    scales: Tensor
    expanded: Tensor
    bias: Tensor | None

    def __init__(
        self,
        weight: QuantizedWeight,
        bias: Tensor | None = None,
        activations: str | Scheme | None = None,
        dequant: str = "runtime",
        *,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(weight, QuantizedWeight):
            raise QuantscopeError(f"Expected a QuantizedWeight, but found {type(weight).__name__}. See qs.quantize.")
        check_choice("dequant mode", dequant, MODES)
        self.out_features, self.in_features = weight.shape
        if bias is not None and not (isinstance(bias, Tensor) and bias.shape == (self.out_features,)):
            found = list(bias.shape) if isinstance(bias, Tensor) else repr(bias)
            raise QuantscopeError(f"Expected the bias to be None or a tensor [{self.out_features}], but found {found}.")
        dtype = dtype or (torch.bfloat16 if bias is None else bias.dtype)
        ops.check_dtype(dtype)

        self._dequant = dequant
        self._scheme = weight._scheme
        self._activations = None if activations is None else get_scheme(activations)
        own_bias = None if bias is None else nn.Parameter(bias.detach().to(weight.device, dtype, copy=True), False)
        self.register_parameter("bias", own_bias)
        self._hold(weight, dtype)

    @property
    def dequant(self) -> str:
        return self._dequant

    @property
    def activations(self) -> str | None:
        return None if self._activations is None else self._activations.name

    @property
    def weight(self) -> QuantizedWeight:
        """The packed weight. In `"load"` mode it is on the host, and may have to be read from its file."""
        if self._dequant != "load":
            return QuantizedWeight(self.codes, self.scales, self._scheme)
        return self._packed if isinstance(self._packed, QuantizedWeight) else self._packed()

    def forward(self, x: Tensor) -> Tensor:
        # Straight from the dictionaries: nn.Module's attribute look-up is a tenth of a small layer's time.
        held: dict[str, Any] = self._buffers
        bias = self._parameters["bias"]
        if self._activations is not None:
            x = ops.fake_quantize(x, self._activations.carry)
        if self._dequant == "runtime":
            return ops.linear(x, held["codes"], held["scales"], bias)
        if self._dequant == "unfused":
            return _dense(x, ops.dequantize(held["codes"], held["scales"], x.dtype), bias)
        return _dense(x, held["expanded"], bias)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}, "
            f"scheme={self._scheme}, activations={self._activations}, dequant={self._dequant}"
        )

    def _hold(self, weight: QuantizedWeight, dtype: torch.dtype) -> None:
        if self._dequant == "load":
            self.register_buffer("expanded", weight.dequantize(dtype), persistent=False)
            self._packed = weight._reread or weight.to("cpu")
        else:
            # As bytes they are safe from `.to(dtype)`. They are never written to, so the weight can share them.
            self.register_buffer("codes", weight._codes, persistent=False)
            self.register_buffer("scales", weight._scales, persistent=False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        was_float16 = self._dequant == "load" and self.expanded.dtype is torch.float16
        super()._apply(fn, recurse)
        if was_float16 and self.expanded.dtype is not torch.float16:  # the one dtype that can have lost values
            self.expanded = self.weight.to(self.expanded.device).dequantize(self.expanded.dtype)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        weight = self.weight
        destination[prefix + "weight"], destination[prefix + "weight_scale"] = weight._codes, weight._scales
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        keys = (prefix + "weight", prefix + "weight_scale")
        absent = [key for key in keys if key not in state_dict]
        missing_keys.extend(absent)
        if len(absent) == 1:
            error_msgs.append(f"{absent[0]} is missing, and codes can only be loaded together with their scales.")
        elif not absent:
            try:
                self._replace_weight(*(state_dict[key] for key in keys))
            except QuantscopeError as error:
                error_msgs.append(f"{keys[0]}: {error}")
        rest = {key: value for key, value in state_dict.items() if key not in keys}
        super()._load_from_state_dict(rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)

    def _replace_weight(self, codes: Tensor, scales: Tensor) -> None:
        wanted = [(torch.uint8, shape) for shape in self._scheme.packed_shapes(self.out_features, self.in_features)]
        found = [(tensor.dtype, tuple(tensor.shape)) for tensor in (codes, scales)]
        if found != wanted:
            raise QuantscopeError(f"expected packed codes and scales {wanted}, but found {found}.")
        if where := find_nan_scale(scales, self._scheme):
            raise QuantscopeError(f"the scale is NaN at {where}.")
        held = self.expanded if self._dequant == "load" else self.codes
        codes, scales = (tensor.to(held.device, copy=True).contiguous() for tensor in (codes, scales))
        self._hold(QuantizedWeight(codes, scales, self._scheme), held.dtype)


def _dense(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    ops.check_input(x, weight.shape[1], weight.device)
    if weight.dtype is not x.dtype:
        message = (
            f'This dequant="load" layer holds {weight.dtype} and converts its weight on every call with {x.dtype}.'
        )
        if not torch.compiler.is_compiling():
            warnings.warn(f"{message} Call .to({x.dtype}) on it once.", FallbackWarning, stacklevel=1)
        weight = weight.to(x.dtype)
    return nn.functional.linear(x, weight, None if bias is None else bias.to(x.dtype))
