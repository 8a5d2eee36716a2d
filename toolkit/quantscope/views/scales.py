"""Pictures of block scales and codes."""

from collections import Counter
from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import BoundaryNorm, ListedColormap, LogNorm
from matplotlib.ticker import MaxNLocator, NullLocator, PercentFormatter
from numpy.typing import NDArray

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
    exponents = range(min(overall) - 1, max(overall) + 2)

    groups = [(kind, [merge(rows) for _, rows in group.groupby("depth", dropna=False)["log2_counts"]])
              for kind, group in by_projection(data)]  # fmt: skip
    widest = max(len(columns) for _, columns in groups)
    start, centres = 0.0, []
    for _, columns in groups:
        shares = np.array([[column[e] / max(1, column.total()) for column in columns] for e in exponents])
        width = max(len(columns), 0.7 * widest)  # room for its label
        mesh = ax.pcolormesh(
            np.linspace(start, start + width, len(columns) + 1),
            np.arange(exponents.start, exponents.stop + 1) - 0.5,
            np.ma.masked_equal(shares, 0),
            norm=LogNorm(RAREST, 1),
            cmap=_SHARES,
            rasterized=True,
        )
        centres.append(start + width / 2)
        start += width + 0.08 * widest
    ax.set_xticks(centres, [label(kind, 14) for kind, _ in groups])
    ax.yaxis.set_major_locator(MaxNLocator(12, integer=True))
    bar = ax.figure.colorbar(mesh, ax=ax, pad=0.015, aspect=25, format=lambda share, _: f"{100 * share:g}%")
    bar.ax.yaxis.set_minor_locator(NullLocator())
    finish_colorbar(bar, "Share of the layer's blocks")
    xlabel = "Layers by projection, from the first to the last within each"
    return finish(ax, scale_verdict(overall), xlabel, "log₂ of block scale", grid=None)


def merge(histograms: Iterable[Mapping[int, int]]) -> Counter[int]:
    total: Counter[int] = Counter()
    for histogram in histograms:
        total.update(histogram)
    return total


def scale_verdict(overall: Counter[int]) -> str:
    """How few scales cover nine blocks in ten."""
    covered = np.cumsum([count for _, count in overall.most_common()]) / overall.total()
    needed = int(np.searchsorted(covered, 0.9)) + 1
    if needed == len(overall):
        return f"The blocks use {units.count(needed, 'different scale')} in all"
    percent = int(100 * covered[needed - 1])
    return f"{percent}% of blocks use just {needed} of the {len(overall)} scales that occur"


def plot_scale_map(log2_scales: NDArray[np.float32], group_size: int, ax: Axes) -> Axes:
    """One layer's scales where they lie. A bright column is an outlier input channel; a bright row, an output."""
    if np.isnan(log2_scales).all():
        return finish(ax, "Every block is zero", "", "", grid=None)
    rows, blocks = log2_scales.shape
    low, high = int(np.nanmin(log2_scales)), int(np.nanmax(log2_scales))
    pooled = log2_scales
    for axis, side in enumerate(log2_scales.shape):  # by the largest, so that no outlier is lost between pixels
        pooled = np.fmax.reduceat(pooled, np.linspace(0, side, min(side, MOST_CELLS), False).astype(int), axis)
    image = ax.imshow(
        pooled,
        cmap=colormaps["viridis"].resampled(high - low + 1),
        norm=BoundaryNorm(np.arange(low, high + 2) - 0.5, high - low + 1),
        extent=(0, blocks * group_size, rows, 0),
        aspect="auto",
        interpolation="nearest",
    )
    bar = ax.figure.colorbar(image, ax=ax, pad=0.02, ticks=MaxNLocator(8, integer=True, min_n_ticks=1))
    finish_colorbar(bar, "log₂ of scale" + (" (largest in each cell)" if pooled.size < log2_scales.size else ""))
    return finish(ax, f"Scales span {2 ** (high - low):,.6g}×", "Input channel", "Output channel", grid=None)


def plot_elements(shares: "pd.Series[float]", ax: Axes) -> Axes:
    """How often each element value is used. A tall bar at zero means that outliers set the scales."""
    ax.barh([units.whole(value) for value in shares.index], shares.to_numpy(), color=PALETTE[0])
    ax.xaxis.set_major_locator(MaxNLocator(4))
    ax.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return finish(ax, f"{shares[0.0]:.1%} of weights are zero", "Share of weights", "Element value", grid="x")
