"""What each execution mode costs in memory and time, measured on this machine's CPU."""

import functools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import cycle, permutations
from time import perf_counter

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from quantscope.analysis.memory import held_bytes, transient_bytes
from quantscope.checkpoints.checkpoint import Source, open_checkpoint
from quantscope.checkpoints.spec import LayerSpec
from quantscope.errors import QuantscopeError, check_count
from quantscope.layers.base import MODES
from quantscope.layers.linear import QuantLinear
from quantscope.models.building import build_linear
from quantscope.progress import track
from quantscope_kernels.ops import check_dtype, is_tuned

BATCHES = (1, 4, 16, 64, 256)
SAMPLE_BYTES = 128 << 20  # of packed weights: more than a processor's cache, and little beside its memory
LEAST_ROUNDS, MOST_ROUNDS, SECONDS_PER_BATCH = 3, 25, 2.0


@dataclass(frozen=True)
class _Sampled:
    spec: LayerSpec
    stands_for: float  # how many of the checkpoint's layers, itself included


def tradeoff(source: Source, *, batches: Iterable[int] = BATCHES, dtype: torch.dtype | None = None) -> pd.DataFrame:
    """A row for each mode and batch size (rows of input), for all of the quantized layers together.

    `bytes` is what they hold, and `peak_bytes` adds the most that any one call allocates. `load_seconds` includes
    reading the files, from the page cache. `seconds` is the median time of one call to each layer, and `seconds_low`
    and `seconds_high` are its quartiles.

    Layers are called in the model's order, so that weights leave the cache as they would in use, and the modes take
    turns. Each expert counts as a layer. Of a large model, a sample with every shape is loaded, and the results
    are scaled by the count of each.
    """
    checkpoint = open_checkpoint(source)
    matrices = [matrix for spec in checkpoint._require_specs().values() for matrix in spec.matrices()]
    sample = _sample(matrices)
    batches = list(dict.fromkeys(batches)) if isinstance(batches, Iterable) else [batches]
    if not batches:
        raise QuantscopeError("batches is empty. Give at least one batch size.")
    for batch in batches:
        check_count("A batch size", batch, 1)
    dtype = dtype or checkpoint._dtype
    check_dtype(dtype)

    rows = []
    with torch.inference_mode():
        layers, load_seconds = _load(sample, dtype)
        held = {mode: round(_scaled(sample, map(held_bytes, layers[mode]))) for mode in MODES}
        for batch in track(batches, "Timing the modes", "batch size"):
            inputs = _inputs(sample, batch, dtype)
            transient = {mode: _largest_transient(sample, layers[mode], inputs) for mode in MODES}  # also warms up
            for mode, times in _time(sample, layers, inputs).items():
                low, median, high = np.percentile(times, (25, 50, 75))
                peak = held[mode] + transient[mode]
                rows.append((mode, batch, held[mode], peak, load_seconds[mode], median, low, high))

    columns = ("mode", "batch", "bytes", "peak_bytes", "load_seconds", "seconds", "seconds_low", "seconds_high")
    table = pd.DataFrame(sorted(rows, key=lambda row: (MODES.index(row[0]), row[1])), columns=columns)
    table.attrs.update(
        dtype=str(dtype).removeprefix("torch."),
        tuned=all(is_tuned(layer._layout) for layer in layers["runtime"]),
        threads=torch.get_num_threads(),
        layers=len(matrices),
        layers_measured=len(sample),
    )
    return table


def _kind(spec: LayerSpec) -> tuple[object, ...]:
    return spec.shape, spec.scheme, str(spec.inputs), str(spec.outputs), spec.bias is None


def _sample(specs: list[LayerSpec]) -> list[_Sampled]:
    """The same share of each kind of layer, and at least one, in the model's order."""
    share = min(1.0, SAMPLE_BYTES / sum(spec.nbytes for spec in specs))
    kinds = defaultdict(list)
    for spec in specs:
        kinds[_kind(spec)].append(spec)
    stands_for: dict[str, float] = {}
    for alike in kinds.values():
        chosen = alike[: max(1, round(share * len(alike)))]
        stands_for |= {spec.name: len(alike) / len(chosen) for spec in chosen}
    return [_Sampled(spec, stands_for[spec.name]) for spec in specs if spec.name in stands_for]


def _scaled(sample: list[_Sampled], values: Iterable[float]) -> float:
    return sum(item.stands_for * value for item, value in zip(sample, values, strict=True))


def _load(sample: list[_Sampled], dtype: torch.dtype) -> tuple[dict[str, list[QuantLinear]], dict[str, float]]:
    """Timed once, with nothing freed in between: loading into memory that was just used would look too fast."""
    layers: dict[str, list[QuantLinear]] = {mode: [] for mode in MODES}
    seconds = dict.fromkeys(MODES, 0.0)
    for item in sample:
        item.spec.load()  # into the page cache, so that the first mode does not pay for the disk
    for item, order in zip(sample, cycle(permutations(MODES))):
        for mode in order:
            start = perf_counter()
            layers[mode].append(build_linear(item.spec, mode, dtype))
            seconds[mode] += item.stands_for * (perf_counter() - start)
    return layers, seconds


def _inputs(sample: list[_Sampled], batch: int, dtype: torch.dtype) -> dict[int, Tensor]:
    generator = torch.Generator().manual_seed(0)
    widths = sorted({item.spec.shape[1] for item in sample})
    return {width: torch.randn(batch, width, generator=generator).to(dtype) for width in widths}


def _largest_transient(sample: list[_Sampled], layers: list[QuantLinear], inputs: dict[int, Tensor]) -> int:
    one_of_each = {_kind(item.spec): layer for item, layer in zip(sample, layers, strict=True)}
    return max(transient_bytes(functools.partial(layer, inputs[layer.in_features])) for layer in one_of_each.values())


def _time(
    sample: list[_Sampled], layers: dict[str, list[QuantLinear]], inputs: dict[int, Tensor]
) -> dict[str, list[float]]:
    seconds = defaultdict(list)
    deadline = perf_counter() + SECONDS_PER_BATCH
    for done in range(MOST_ROUNDS):
        if done >= LEAST_ROUNDS and perf_counter() > deadline:
            break
        for mode in MODES:
            times = []
            for layer in layers[mode]:
                x = inputs[layer.in_features]
                start = perf_counter()
                layer(x)
                times.append(perf_counter() - start)
            seconds[mode].append(_scaled(sample, times))
    return seconds
