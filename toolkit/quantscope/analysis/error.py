"""How far each quantized weight is from the float one."""

import math
from collections.abc import Sequence

import pandas as pd

from quantscope.checkpoints.checkpoint import Source, open_checkpoint
from quantscope.checkpoints.names import place
from quantscope.checkpoints.spec import LayerSpec
from quantscope.errors import QuantscopeError
from quantscope.formats.nearest import row_chunks
from quantscope.models.pairing import Twin, float_twins
from quantscope.progress import track


def weight_error(source: Source, base: Source) -> pd.DataFrame:
    """A row for each quantized layer, against the float checkpoint that it was made from.

    `signal` and `noise` are the sums of squares of the float weights and of the errors, in float64. So the SQNR of
    several layers together is `10 * log10(signal.sum() / noise.sum())`.
    """
    checkpoint, base = open_checkpoint(source), open_checkpoint(base)
    twins, rows = float_twins(checkpoint, base), []
    for spec in track(checkpoint._specs.values(), "Comparing weights", "layer"):
        row = matrices_error(spec.matrices(), twins[spec.name])
        if not math.isfinite(row["signal"]):
            raise QuantscopeError(f"{spec.name} holds NaN or infinity in the base, {base.name}.")
        rows.append(place(spec.name) | row)
    return pd.DataFrame(rows)


def matrices_error(specs: Sequence[LayerSpec], twins: Sequence[Twin]) -> dict[str, float]:
    """Of some matrices together, with one in memory at a time. A NaN code counts as an infinite error."""
    signal = noise = largest = 0.0
    for spec, twin in zip(specs, twins, strict=True):
        ours, original = spec.load().dequantize(), twin()
        for rows in row_chunks(ours.shape):
            exact = original[rows].double().flatten()
            error = ours[rows].double().flatten().sub_(exact).nan_to_num_(math.inf, math.inf, -math.inf)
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
