"""An open checkpoint: its headers, with tensors read on demand."""

from __future__ import annotations

from collections import Counter
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from quantscope.checkpoints import dialects, hub
from quantscope.checkpoints.folders import COMPANIONS, CONFIG, INDEX, TOKENIZER_FILES, read_tensors
from quantscope.checkpoints.names import natural_key, place
from quantscope.checkpoints.spec import LayerSpec
from quantscope.checkpoints.tensors import FLOATS, StoredTensor
from quantscope.errors import QuantscopeError, suggest
from quantscope.files import PathLike, as_path, explained
from quantscope.formats.weight import QuantizedWeight
from quantscope_kernels.ops import DTYPES

if TYPE_CHECKING:
    import pandas as pd

SUMMARY_COLUMNS = (
    *("layer", "projection", "depth", "out_features", "in_features", "experts"),
    *("scheme", "scales", "activations", "bias", "nbytes", "bits_per_weight"),
)


class Checkpoint:
    """Get one from `open`. Public: `name`, `path`, `dialect`, `layers`, `nbytes`, `summary` and `weight`."""

    def __init__(self, path: Path, name: str) -> None:
        self.name = name
        self.path = path if path.is_dir() else path.parent
        declared = dialects.recognize(self.path)
        self.dialect, self._config = declared.dialect, declared.config
        if path == self.path and (base_name := declared.quantization.get("model_file_base_name")):  # AutoGPTQ's
            named = self.path / f"{Path(str(base_name)).name}.safetensors"
            self._tensors = read_tensors(named if named.is_file() else path)
        else:
            self._tensors = read_tensors(path)
        self._reading = reading = dialects.read(declared, self._tensors)
        if reading.problems:
            more = len(reading.problems) - 1
            raise QuantscopeError(f"{path}: {reading.problems[0]}" + (f" ({more} more layers fail.)" if more else ""))
        self._specs = {name: reading.layers[name] for name in sorted(reading.layers, key=natural_key)}

    @property
    def layers(self) -> list[str]:
        """The names of the quantized modules, as the file spells them. A float checkpoint has none."""
        return list(self._specs)

    @property
    def nbytes(self) -> int:
        """Of all its tensors."""
        return sum(tensor.entry.nbytes for tensor in self._tensors.values())

    def weight(self, name: str) -> QuantizedWeight:
        """Read one layer's weight."""
        return self._spec(name).load()

    def summary(self) -> pd.DataFrame:
        """A row for each quantized layer, from the headers alone."""
        import pandas as pd

        rows = [
            (
                *place(spec.name).values(),
                *spec.shape[-2:],
                spec.shape[0] if len(spec.shape) == 3 else 1,
                spec.scheme.name,
                spec.scheme.sharing(),
                spec.inputs and str(spec.inputs),
                spec.bias is not None,
                spec.nbytes,
                8 * spec.nbytes / spec.weights,
            )
            for spec in self._specs.values()
        ]
        return pd.DataFrame(rows, columns=SUMMARY_COLUMNS)

    def __repr__(self) -> str:
        layers = f"{len(self._specs)} quantized layers"
        return f"Checkpoint({self.name!r}, {self.dialect}, {layers}, {self.nbytes / 1e6:,.1f} MB)"

    # The rest is for this package.

    def _spec(self, name: str) -> LayerSpec:
        if name not in self._require_specs():
            hint = " It is stored in float." if f"{name}.weight" in self._tensors else suggest(name, self._specs)
            raise QuantscopeError(f"{self.name} has no quantized layer {name!r}.{hint}")
        return self._specs[name]

    def _require_specs(self) -> dict[str, LayerSpec]:
        if not self._specs:
            raise QuantscopeError(
                f"{self.name} is a float checkpoint, with no quantized layer. See qs.quantize_checkpoint."
            )
        return self._specs

    @property
    def _unquantized(self) -> dict[str, StoredTensor]:
        """The tensors that belong to no quantized layer or quantizer."""
        consumed = self._reading.consumed
        return {name: tensor for name, tensor in self._tensors.items() if name not in consumed}

    @cached_property
    def _dtype(self) -> torch.dtype:
        """What the model computes in: the config's dtype, or else that of most of its float bytes."""
        declared = self._config.get("dtype") or self._config.get("torch_dtype")
        sizes: Counter[torch.dtype] = Counter()
        for tensor in self._tensors.values():
            if FLOATS.get(tensor.entry.dtype) in DTYPES:
                sizes[FLOATS[tensor.entry.dtype]] += tensor.entry.nbytes
        commonest = sizes.most_common(1)[0][0] if sizes else torch.bfloat16
        return next((dtype for dtype in DTYPES if str(dtype) in (declared, f"torch.{declared}")), commonest)

    @property
    def _files(self) -> set[Path]:
        beside = (self.path / name for name in (CONFIG, INDEX, *COMPANIONS))
        return {tensor.path for tensor in self._tensors.values()} | {file for file in beside if file.is_file()}

    @property
    def _has_tokenizer(self) -> bool:
        return any((self.path / file).is_file() for file in TOKENIZER_FILES)


Source = PathLike | Checkpoint


def open_checkpoint(source: Source) -> Checkpoint:
    """Open a folder, a .safetensors file or a Hub id such as `"owner/name"`, reading its headers only.

    A Hub id is first downloaded to huggingface_hub's cache. A local path of the same name wins.
    """
    if isinstance(source, Checkpoint):
        return source
    path = as_path(source)
    with explained("open", path):
        if path.exists():
            return Checkpoint(path, name=path.resolve().name if path.name == ".." else path.name)
    if hub.is_hub_id(source):
        return Checkpoint(hub.download(str(source)), name=str(source))
    raise QuantscopeError(f"{path} does not exist. Give a folder, a .safetensors file or a Hub id like owner/name.")


open = open_checkpoint  # its public name: qs.open
