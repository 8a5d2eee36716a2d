"""How far each quantized weight is from the float one."""

import math

import pandas as pd
from torch import Tensor

from quantscope.checkpoints.checkpoint import Checkpoint, Source, open_checkpoint
from quantscope.checkpoints.names import place
from quantscope.checkpoints.spec import LayerSpec
from quantscope.checkpoints.tensors import FLOATS, StoredTensor
from quantscope.errors import QuantscopeError
from quantscope.formats.weight import QuantizedWeight, row_chunks
from quantscope.progress import track


def weight_error(source: Source, base: Source) -> pd.DataFrame:
    """A row for each quantized layer, against the float checkpoint that it was made from.

    `signal` and `noise` are the sums of squares of the float weights and of the errors, in float64. So the SQNR of
    several layers together is `10 * log10(signal.sum() / noise.sum())`.
    """
    specs, base = open_checkpoint(source)._require_specs(), open_checkpoint(base)
    pairs = [(spec, float_twin(spec, base)) for spec in specs.values()]
    rows = []
    for spec, twin in track(pairs, "Comparing weights", "layer"):
        row = layer_error(spec.load(), twin.read())
        if not math.isfinite(row["signal"]):
            raise QuantscopeError(f"{twin.entry.name} holds NaN or infinity in the base, {base.name}.")
        rows.append(place(spec.name) | row)
    return pd.DataFrame(rows)


def float_twin(spec: LayerSpec, base: Checkpoint) -> StoredTensor:
    """The base's weight for a quantized layer."""
    twin = base._tensors.get(f"{spec.name}.weight")
    if twin is None and spec.name == "lm_head" and base._config.get("tie_word_embeddings", True):
        twin = base._tensors.get("model.embed_tokens.weight")
    if twin is None or twin.entry.dtype not in FLOATS or twin.entry.shape != spec.shape:
        raise QuantscopeError(
            f"{spec.name} needs a float weight {list(spec.shape)} in the base, but {base.name} has "
            f"{twin.entry if twin else 'no such tensor'}. The base must be the float model that was quantized."
        )
    return twin


def layer_error(weight: QuantizedWeight, original: Tensor) -> dict[str, float]:
    signal = noise = largest = 0.0
    for rows in row_chunks(weight.shape):
        exact = original[rows].double().flatten()
        error = weight._rows(rows).dequantize().double().flatten().sub_(exact)
        signal += float(exact.dot(exact))
        noise += float(error.dot(error))
        largest = max(largest, float(error.abs_().max()))
    sqnr = sqnr_db(signal, noise)
    return {
        "sqnr_db": sqnr,
        "relative_error": 10 ** (-sqnr / 20),
        "max_error": largest,
        "signal": signal,
        "noise": noise,
    }


def sqnr_db(signal: float, noise: float) -> float:
    """Infinite where there is no error."""
    if noise == 0:
        return math.inf
    return 10 * math.log10(signal / noise) if signal / noise > 0 else -math.inf
