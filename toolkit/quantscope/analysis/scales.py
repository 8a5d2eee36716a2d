"""How a checkpoint uses its scales and codes. It needs no float model."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from quantscope.checkpoints.checkpoint import Source, open_checkpoint
from quantscope.checkpoints.names import place
from quantscope.formats.schemes import E8M0
from quantscope.formats.weight import QuantizedWeight
from quantscope.progress import track
from quantscope_kernels.codes import code_values, unpack
from quantscope_kernels.cpu import fallback

BINS_PER_OCTAVE = 4  # for scales that are not powers of two


def scale_stats(source: Source) -> pd.DataFrame:
    """A row for each quantized layer, over every one of its blocks.

    Scales are given as log2 of their magnitude, any global scale included. Blocks of zeros are counted apart and left
    out of the rest, since their scale is arbitrary. `log2_counts` maps log2 scales, rounded to a quarter, to the
    number of blocks that have them.
    """
    specs = open_checkpoint(source)._require_specs()
    rows = [place(spec.name) | _layer_stats(spec.load()) for spec in track(specs.values(), "Reading scales", "layer")]
    return pd.DataFrame(rows)


def element_shares(weight: QuantizedWeight) -> "pd.Series[float]":
    """The share of the weights at each finite element value, in ascending order. +0 and -0 count as one."""
    packed, element = weight._packed, weight._scheme.element
    counts = torch.zeros(1 << element.bits, dtype=torch.int64)
    for codes in packed.codes.flatten(0, -2).split(max(1, fallback.TILE_WEIGHTS // packed.layout.width)):
        counts += torch.bincount(unpack(codes, element.bits, packed.layout.width).flatten(), minlength=len(counts))
    by_value = pd.Series(counts.numpy(), np.array(code_values(element.encoding)) + 0.0)
    return by_value[np.isfinite(by_value.index)].groupby(level=0).sum() / weight.shape.numel()


def scan(matrix: QuantizedWeight) -> tuple[Tensor, int]:
    """Each block's log2 scale, [down, across], with NaN for blocks of zeros; and how many weights are zero."""
    packed = matrix._packed
    (_, _, down, across, width, _), used = packed.layout, torch.zeros(packed.scales.shape, dtype=torch.float64)
    for rows in fallback.tiles(packed):
        is_used = fallback.unscaled(packed, rows).ne_(0)
        if packed.groups is None and width % across == 0:
            by_row = is_used.unflatten(1, (-1, across)).sum(-1)
        else:
            by_row = torch.zeros(len(is_used), used.shape[1]).index_add_(1, fallback.column_blocks(packed), is_used)
        used.index_add_(0, torch.arange(rows.start, rows.stop) // down, by_row.double())
    scales = fallback.block_scales(packed, packed.scales).abs_().double()
    used.masked_fill_(scales == 0, 0)
    log2 = scales.log2().round_() if matrix._scheme.scales == E8M0 else scales.log2()
    return log2.masked_fill_(used == 0, torch.nan), matrix.shape.numel() - int(used.sum())


def _layer_stats(weight: QuantizedWeight) -> dict[str, Any]:
    grids, zeros = zip(*map(scan, weight._matrices()), strict=True)
    every = torch.stack(grids).flatten().numpy()
    log2 = every[~np.isnan(every)]
    bins, counts = np.unique(np.round(log2 * BINS_PER_OCTAVE) / BINS_PER_OCTAVE + 0.0, return_counts=True)
    spread = (log2.min(), np.median(log2), log2.max(), log2.mean(), log2.std()) if log2.size else [np.nan] * 5
    shares = element_shares(weight)
    return {
        "blocks": every.size,
        "zero_blocks": every.size - log2.size,
        **dict(zip(("log2_min", "log2_median", "log2_max", "log2_mean", "log2_std"), spread, strict=True)),
        "zero_share": sum(zeros) / weight.shape.numel(),
        "largest_share": shares.iloc[0] + shares.iloc[-1],
        "log2_counts": dict(zip(bins.tolist(), counts.tolist(), strict=True)),
    }
