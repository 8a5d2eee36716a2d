"""What a dialect makes of a checkpoint's headers. Nothing after this knows who wrote the file."""

import math
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from quantscope.checkpoints.packing import Packing
from quantscope.checkpoints.tensors import StoredTensor
from quantscope.errors import QuantscopeError
from quantscope.formats.activations import Activations, describe
from quantscope.formats.schemes import Scheme
from quantscope.formats.weight import QuantizedWeight, assemble
from quantscope_kernels.codes import pack

REDO = "Download the checkpoint again, or quantize it again."


@dataclass(frozen=True)
class QuantizerSpec:
    """Of a layer's input or output, or of keys or values."""

    scheme: Scheme
    scale: StoredTensor | None = None
    zero: StoredTensor | None = None

    @property
    def tensors(self) -> list[StoredTensor]:
        return [tensor for tensor in (self.scale, self.zero) if tensor is not None]

    def load(self) -> Activations:
        scale = None if self.scale is None else self.scale.read().float().reshape(())
        if self.scale is not None and scale is not None and not 0 < scale < math.inf:
            raise QuantscopeError(
                f"{self.scale.entry.name} is {_spelled(scale)}, but must be positive and finite. {REDO}"
            )
        if self.zero is None:
            return Activations(self.scheme, scale)
        zero = self.zero.read().reshape(())
        return Activations(self.scheme, scale, (zero ^ 0x80).view(torch.int8) if zero.dtype is torch.uint8 else zero)

    def __str__(self) -> str:
        return describe(self.scheme, self.scale is not None)


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    name: str
    shape: tuple[int, ...]  # [out, in], or [experts, out, in]
    scheme: Scheme
    codes: StoredTensor
    packing: Packing
    scales: StoredTensor
    scales_transposed: bool = False
    zeros: StoredTensor | None = None
    zeros_packing: Packing | None = None
    global_scale: StoredTensor | None = None
    g_idx: StoredTensor | None = None  # each input's group
    extras: tuple[StoredTensor, ...] = ()  # that only repeat what the others say
    bias: StoredTensor | None = None
    inputs: QuantizerSpec | None = None
    outputs: QuantizerSpec | None = None

    @property
    def by_kind(self) -> dict[str, list[StoredTensor]]:
        """The tensors of the weight."""
        kinds: dict[str, list[StoredTensor | None]] = {
            "codes": [self.codes],
            "scales": [self.scales, self.global_scale],
            "zero points": [self.zeros],
            "group indices and shapes": [self.g_idx, *self.extras],
        }
        return {kind: [tensor for tensor in tensors if tensor is not None] for kind, tensors in kinds.items()}

    @property
    def tensors(self) -> list[StoredTensor]:
        """All that the layer consumes."""
        quantizers = [tensor for spec in (self.inputs, self.outputs) if spec is not None for tensor in spec.tensors]
        weight = [tensor for tensors in self.by_kind.values() for tensor in tensors]
        return [*weight, *quantizers, *([] if self.bias is None else [self.bias])]

    @property
    def nbytes(self) -> int:
        """Of the weight, in the file."""
        return sum(tensor.entry.nbytes for tensors in self.by_kind.values() for tensor in tensors)

    @property
    def weights(self) -> int:
        return math.prod(self.shape)

    def matrices(self) -> "list[LayerSpec]":
        """Each expert of a stack, or else the one matrix."""
        if len(self.shape) == 2:
            return [self]
        return [
            replace(
                self,
                name=f"{self.name}[{index}]",
                shape=self.shape[1:],
                codes=self.codes.slab(index),
                scales=self.scales.slab(index),
                bias=None if self.bias is None else self.bias.slab(index),
            )
            for index in range(self.shape[0])
        ]

    def is_intact(self) -> bool:
        return all(tensor.is_intact() for tensor in self.tensors)

    def load(self) -> QuantizedWeight:
        codes, permutation, groups = self._read_codes()
        shape, scales = self.scheme.scale_shape(self.shape), self.scales.read()
        scales = scales.reshape(shape[::-1]).T if self.scales_transposed else scales.reshape(shape)
        outer = None if self.global_scale is None else self.global_scale.read().float()
        if outer is not None and not (outer.isfinite().all() and (outer.all() or not self.scheme.global_divides)):
            raise QuantscopeError(f"{self.name}: the global scale is {_spelled(outer)}. {REDO}")
        weight = assemble(self.scheme, self.shape, codes, scales, self._read_zeros(shape), outer, permutation, groups)
        if where := weight._find_bad_scale():
            raise QuantscopeError(
                f"{self.name}: {self.scales.entry.name.rpartition('.')[2]} is NaN or infinite at {where}. "
                f"The layer would output NaN. {REDO}"
            )
        weight._origin = self
        return weight

    def _read_codes(self) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """With act-order, columns are sorted by group. Also returns that order, and the groups if they are ragged."""
        regular = torch.arange(self.shape[-1]) // self.scheme.block_in(self.shape)[1]
        g_idx = regular if self.g_idx is None else self.g_idx.read().long()
        if g_idx.equal(regular):
            return self.packing.stream(self.codes, self.shape), None, None
        if (outside := ((g_idx < 0) | (g_idx > regular[-1])).nonzero()).numel():
            column = int(outside[0])
            raise QuantscopeError(
                f"{self.name}: g_idx puts input {column} in group {int(g_idx[column])}, but there are "
                f"{int(regular[-1]) + 1} groups. {REDO}"
            )
        groups, order = g_idx.sort(stable=True)
        codes = pack(self.packing.codes(self.codes, self.shape).index_select(-1, order), self.packing.bits)
        return codes, order.int(), None if groups.equal(regular) else groups.int()

    def _read_zeros(self, shape: tuple[int, ...]) -> Tensor | None:
        if self.zeros is None or self.zeros_packing is None:
            return None
        half_range = 1 << (self.zeros_packing.bits - 1)
        zeros = (self.zeros_packing.codes(self.zeros, shape).short() - half_range).to(torch.int8)
        return zeros if zeros.any() else None


@dataclass
class Reading:
    """Problems are collected rather than raised, so that one damaged layer does not hide the others."""

    layers: dict[str, LayerSpec] = field(default_factory=dict)
    outputs: dict[str, QuantizerSpec] = field(default_factory=dict)  # of float modules, such as an excluded k_proj
    kv: dict[str, tuple[QuantizerSpec, QuantizerSpec]] = field(default_factory=dict)  # after RoPE, by attention module
    rescaled: bool = False  # the producer moved scales between layers, so weights differ from the float model's
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    @property
    def quantizers(self) -> list[QuantizerSpec]:
        """Those that belong to no quantized layer."""
        return [*self.outputs.values(), *(spec for pair in self.kv.values() for spec in pair)]

    @property
    def consumed(self) -> set[str]:
        specs: list[LayerSpec | QuantizerSpec] = [*self.layers.values(), *self.quantizers]
        return {tensor.entry.name for spec in specs for tensor in spec.tensors}


def _spelled(number: Tensor) -> str:
    return f"{float(number):g}".replace("nan", "NaN")
