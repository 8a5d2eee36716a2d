"""Memory and speed by execution mode."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, NullLocator

from quantscope.analysis.size import Sizes
from quantscope.views import units
from quantscope.views.theme import INK, MARKERS, MODE_COLORS, MUTED, PALETTE, axes_or_new, check_table, finish

TIE = 1.05  # times closer than this count as equal


def plot_tradeoff(data: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Time against batch size for each mode, from `tradeoff`, with its quartiles as a band and its bytes in the key.

    Where the `load` line runs below `runtime`, expanding the weights once buys speed for its memory.
    """
    check_table(data, "tradeoff", ("mode", "batch", "bytes", "seconds", "seconds_low", "seconds_high"))
    ax = axes_or_new(ax, 3.8)
    for (mode, unsorted), marker in zip(data.groupby("mode", sort=False), MARKERS, strict=False):
        rows = unsorted.sort_values("batch")
        color, key = MODE_COLORS[str(mode)], f"{mode}: holds {units.size(rows['bytes'].iloc[0])}"
        ax.fill_between(rows["batch"], rows["seconds_low"], rows["seconds_high"], color=color, alpha=0.2, linewidth=0)
        ax.plot(rows["batch"], rows["seconds"], color=color, marker=marker, markersize=5, linewidth=2, label=key)
    ax.set(xscale="log", yscale="log")
    batches = sorted(data["batch"].unique())
    ax.set_xticks(batches, [f"{batch:,}" for batch in batches])
    wide = data["seconds"].max() > 1000 * data["seconds"].min()
    ax.yaxis.set_major_locator(LogLocator(subs=(1,) if wide else (1, 2, 5)))
    ax.yaxis.set_major_formatter(lambda seconds, _: _round_duration(seconds))
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_minor_locator(NullLocator())
    ax.legend(frameon=False, fontsize=9.5, labelcolor=INK, loc="best")
    return finish(
        ax, speed_verdict(data), "Rows of input (tokens in a batch)", "Time to call every quantized layer once"
    )


def speedups(data: pd.DataFrame, over: str) -> "pd.Series[float]":
    """By batch size, how many times faster `runtime` is than another mode."""
    seconds = data.pivot_table(index="batch", columns="mode", values="seconds")
    return seconds[over] / seconds["runtime"]


def speed_verdict(data: pd.DataFrame) -> str:
    if not {"runtime", "load"} <= set(data["mode"]):
        return "Time by batch size"
    speedup = speedups(data, "load")
    load_wins = speedup.index[speedup < 1 / TIE]
    if load_wins.empty:
        return f"Dequantizing at run time is {'faster' if speedup.min() > TIE else 'no slower'} at every batch size"
    if len(load_wins) == len(speedup):
        return "Dequantizing at load is faster at every batch size"
    if list(load_wins) == list(speedup.index[-len(load_wins) :]):
        return f"Dequantizing at load is faster from {load_wins[0]:,} rows"
    return f"Dequantizing at load is faster only at a batch of {', '.join(map(str, load_wins))}"


def plot_size(sizes: Sizes, scheme: str, ax: Axes) -> Axes:
    """The model's bytes before and after. A long grey part is why a model shrinks less than its layers do."""
    rest = sizes.total - sizes.packed
    names, layers = [sizes.dtype, scheme if len(scheme) < 14 else "quantized"], [sizes.expanded, sizes.packed]
    ax.barh(names, layers, 0.62, color=PALETTE[0], label="Quantized layers")
    ax.barh(names, rest, 0.62, left=layers, color="#c3cad4", label="Left in float")
    for row, nbytes in enumerate(layers):
        for start, width, color in ((0, nbytes, "white"), (nbytes, rest, INK)):
            if width > 0.09 * sizes.float_total:
                ax.text(start + width / 2, row, units.size(width), ha="center", va="center", fontsize=9, color=color)
        ax.text(
            nbytes + rest, row, f"  {units.size(nbytes + rest)}", va="center", fontsize=10, weight="bold", color=INK
        )
    ax.set(xlim=(0, 1.11 * sizes.float_total), xticks=[])
    ax.invert_yaxis()
    ax.legend(frameon=False, fontsize=9, labelcolor=MUTED, ncols=2, loc="upper left", bbox_to_anchor=(-0.01, 0.02))
    title = (
        f"The layers shrink {sizes.expanded / sizes.packed:.2f}×, and the model {sizes.float_total / sizes.total:.2f}×"
    )
    finish(ax, title, "", "", grid=None).spines["bottom"].set_visible(False)
    return ax


def _round_duration(seconds: float) -> str:
    number, unit = units.duration(seconds * (1 + 1e-9)).split()
    return f"{float(number.replace(',', '')):g} {unit}"
