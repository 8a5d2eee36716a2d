"""Pictures of block scales and codes."""

from collections import Counter
from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, LogNorm
from matplotlib.ticker import MaxNLocator, NullLocator, PercentFormatter
from numpy.typing import NDArray

from quantscope.analysis.scales import BINS_PER_OCTAVE
from quantscope.views import units
from quantscope.views.theme import PALETTE, axes_or_new, by_projection, check_table, finish, finish_colorbar, label

RAREST = 1e-4  # shares below this get the palest colour
MOST_CELLS = 256  # along a side of a layer's map
_SHARES = ListedColormap(colormaps["YlGnBu"](np.linspace(0.15, 1, 256))).with_extremes(bad="#f5f6f8")


def plot_scales(data: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """The distribution of log2 scale in every layer, from `scale_stats`: a column each, by projection and depth.

    Pale cells far above a dark band are outlier blocks, whose small weights round to zero. A column out of line with
    its neighbours is a layer to look at. Experts at one depth share a column.
    """
    check_table(data, "scale_stats", ("projection", "depth", "log2_counts"))
    ax = axes_or_new(ax, 3.8)
    overall = merge(data["log2_counts"])
    if not overall:
        return finish(ax, "Every block is zero, so no scale matters", "", "", grid=None)
    step = 1 if all(float(key).is_integer() for key in overall) else 1 / BINS_PER_OCTAVE
    exponents = np.arange(min(overall) - step, max(overall) + 1.5 * step, step)

    groups = [(kind, [merge(rows) for _, rows in group.groupby("depth", dropna=False)["log2_counts"]])
              for kind, group in by_projection(data)]  # fmt: skip
    widest = max(len(columns) for _, columns in groups)
    start, centres = 0.0, []
    for _, columns in groups:
        shares = np.array([[column[e] / max(1, column.total()) for column in columns] for e in exponents])
        width = max(len(columns), 0.7 * widest)  # room for its label
        mesh = ax.pcolormesh(
            np.linspace(start, start + width, len(columns) + 1),
            np.append(exponents, exponents[-1] + step) - step / 2,
            np.ma.masked_equal(shares, 0),
            norm=LogNorm(RAREST, 1),
            cmap=_SHARES,
            rasterized=True,
        )
        centres.append(start + width / 2)
        start += width + 0.08 * widest
    ax.set_xticks(centres, [label(kind, 14) for kind, _ in groups])
    ax.yaxis.set_major_locator(MaxNLocator(12, integer=step == 1 or len(exponents) > 12))
    bar = ax.figure.colorbar(mesh, ax=ax, pad=0.015, aspect=25, format=lambda share, _: f"{100 * share:g}%")
    bar.ax.yaxis.set_minor_locator(NullLocator())
    finish_colorbar(bar, "Share of the layer's blocks")
    xlabel = "Layers by projection, from the first to the last within each"
    return finish(ax, scale_verdict(overall), xlabel, "log₂ of block scale", grid=None)


def merge(histograms: Iterable[Mapping[float, int]]) -> Counter[float]:
    total: Counter[float] = Counter()
    for histogram in histograms:
        total.update(histogram)
    return total


def scale_verdict(overall: Counter[float]) -> str:
    """How few scales cover nine blocks in ten."""
    if not all(float(key).is_integer() for key in overall):
        ordered = sorted(overall)
        below = np.cumsum([overall[key] for key in ordered]) / overall.total()
        low, high = (ordered[int(np.searchsorted(below, share))] for share in (0.05, 0.95))
        factors = (units.digits(2.0**octaves, 2) for octaves in (high - low, ordered[-1] - ordered[0]))
        return "The middle 90% of scales span about {}×, and all of them {}×".format(*factors)
    covered = np.cumsum([count for _, count in overall.most_common()]) / overall.total()
    needed = int(np.searchsorted(covered, 0.9)) + 1
    if needed == len(overall):
        return f"The blocks use {units.count(needed, 'different scale')} in all"
    percent = int(100 * covered[needed - 1])
    return f"{percent}% of blocks use just {needed} of the {len(overall)} scales that occur"


def plot_scale_map(log2_scales: NDArray[np.float64], shape: tuple[int, ...], ax: Axes) -> Axes:
    """One layer's scales where they lie. A bright column is an outlier input channel; a bright row, an output."""
    if np.isnan(log2_scales).all():
        return finish(ax, "Every block is zero", "", "", grid=None)
    low, high = np.nanmin(log2_scales), np.nanmax(log2_scales)
    is_whole = not np.nan_to_num(log2_scales % 1).any()
    levels, margin = (int(high - low) + 1, 0.5) if is_whole else (256, 0.01)
    pooled = log2_scales
    for axis, side in enumerate(log2_scales.shape):  # by the largest, so that no outlier is lost between pixels
        pooled = np.fmax.reduceat(pooled, np.linspace(0, side, min(side, MOST_CELLS), False).astype(int), axis)
    image = ax.imshow(
        pooled,
        cmap=colormaps["viridis"].resampled(levels),
        vmin=low - margin,
        vmax=high + margin,
        extent=(0, shape[1], shape[0], 0),
        aspect="auto",
        interpolation="nearest",
    )
    bar = ax.figure.colorbar(image, ax=ax, pad=0.02, ticks=MaxNLocator(8, integer=is_whole, min_n_ticks=1))
    finish_colorbar(bar, "log₂ of scale" + (" (largest in each cell)" if pooled.size < log2_scales.size else ""))
    return finish(
        ax, f"Scales span {units.digits(2 ** (high - low), 2)}×", "Input channel", "Output channel", grid=None
    )


def plot_elements(shares: "pd.Series[float]", zero_share: float, ax: Axes) -> Axes:
    """How often each element value is used. A tall bar at zero means that outliers set the scales."""
    ax.barh(range(len(shares)), shares.to_numpy(), 0.8 if len(shares) <= 16 else 1.0, color=PALETTE[0])
    named = np.unique(
        np.linspace(0, len(shares) - 1, min(len(shares), 16 if len(shares) <= 16 else 9)).round().astype(int)
    )
    ax.set_yticks(named, [f"{shares.index[i]:g}".replace("-", "−") for i in named])
    ax.xaxis.set_major_locator(MaxNLocator(4))
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    return finish(ax, f"{zero_share:.1%} of weights are zero", "Share of weights", "Element value", grid="x")
