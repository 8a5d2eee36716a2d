"""What a dialect makes of a checkpoint's headers. Nothing after this knows who wrote the file."""

from dataclasses import dataclass, field

from quantscope.checkpoints.tensors import StoredTensor
from quantscope.errors import QuantscopeError
from quantscope.formats.schemes import Scheme
from quantscope.formats.weight import QuantizedWeight, find_nan_scale


@dataclass(frozen=True)
class LayerSpec:
    name: str
    shape: tuple[int, int]
    scheme: Scheme
    activations: Scheme | None
    codes: StoredTensor
    scales: StoredTensor
    bias: StoredTensor | None

    @property
    def nbytes(self) -> int:
        """Of the packed weight."""
        return self.codes.entry.nbytes + self.scales.entry.nbytes

    @property
    def tensor_names(self) -> list[str]:
        return [tensor.entry.name for tensor in (self.codes, self.scales, self.bias) if tensor is not None]

    def load(self) -> QuantizedWeight:
        scales = self.scales.read()
        if where := find_nan_scale(scales, self.scheme):
            raise QuantscopeError(
                f"{self.name}: {self.scales.entry.name.rpartition('.')[2]} is NaN (byte 0xFF) at {where}. "
                "The layer would output NaN. Download the checkpoint again, or quantize it again."
            )
        return QuantizedWeight(self.codes.read(), scales, self.scheme, reread=self.load)


@dataclass
class Reading:
    """Problems are collected rather than raised, so that one damaged layer does not hide the others."""

    layers: dict[str, LayerSpec] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
