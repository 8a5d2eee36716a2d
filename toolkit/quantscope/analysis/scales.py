"""How a checkpoint uses its scales and codes. It needs no float model."""

from typing import Any

import pandas as pd
import torch
from torch import Tensor

from quantscope.checkpoints.checkpoint import Source, open_checkpoint
from quantscope.checkpoints.names import place
from quantscope.formats.elements import code_values
from quantscope.formats.schemes import SCALE_BIAS
from quantscope.formats.weight import QuantizedWeight
from quantscope.progress import track

_MAGNITUDE_BITS = 0x7777777777777777  # of 16 packed codes


def scale_stats(source: Source) -> pd.DataFrame:
    """A row for each quantized layer, over every one of its blocks.

    Scales are given as log2. Blocks of zeros are counted apart and left out of the rest, since their scale is
    arbitrary. `log2_counts` maps each log2 scale to the number of blocks that have it.
    """
    specs = open_checkpoint(source)._require_specs()
    rows = [place(spec.name) | _layer_stats(spec.load()) for spec in track(specs.values(), "Reading scales", "layer")]
    return pd.DataFrame(rows)


def log2_scales(weight: QuantizedWeight) -> Tensor:
    """The log2 scale of each block, [out, in / 32], with NaN for blocks of zeros."""
    return (weight._scales.float() - SCALE_BIAS).masked_fill_(_zero_blocks(weight), torch.nan)


def element_shares(weight: QuantizedWeight) -> "pd.Series[float]":
    """The share of the weights at each element value, in ascending order. +0 and -0 count as one."""
    pairs = torch.bincount(weight._codes.flatten(), minlength=256).view(16, 16)
    counts = pd.Series((pairs.sum(0) + pairs.sum(1)).numpy(), (code_values(weight._scheme.element) + 0.0).numpy())
    return counts.groupby(level=0).sum() / weight.shape.numel()


def _layer_stats(weight: QuantizedWeight) -> dict[str, Any]:
    is_zero = _zero_blocks(weight)
    counts = torch.bincount(weight._scales.flatten(), minlength=256)
    counts -= torch.bincount(weight._scales[is_zero], minlength=256)
    histogram = {byte - SCALE_BIAS: count for byte, count in enumerate(counts.tolist()) if count}
    shares = element_shares(weight)
    return {
        "blocks": is_zero.numel(),
        "zero_blocks": int(is_zero.sum()),
        **_describe(histogram),
        "zero_share": shares[0.0],
        "largest_share": shares.iloc[0] + shares.iloc[-1],
        "log2_counts": histogram,
    }


def _describe(histogram: dict[int, int]) -> dict[str, float]:
    columns = ("log2_min", "log2_median", "log2_max", "log2_mean", "log2_std")
    if not histogram:
        return dict.fromkeys(columns, torch.nan)
    values, counts = torch.tensor(list(histogram.items()), dtype=torch.float64).T
    total = counts.sum()
    middle = torch.searchsorted(counts.cumsum(0), torch.stack(((total + 1) // 2, total // 2 + 1)))
    mean = (values * counts).sum() / total
    std = ((values - mean).square() * counts).sum().div(total).sqrt()
    return dict(zip(columns, map(float, (values[0], values[middle].mean(), values[-1], mean, std)), strict=True))


def _zero_blocks(weight: QuantizedWeight) -> Tensor:
    halves = weight._codes.view(torch.int64)
    return (halves[:, 0::2] | halves[:, 1::2]) & _MAGNITUDE_BITS == 0
