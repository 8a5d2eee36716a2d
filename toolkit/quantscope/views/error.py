"""Pictures of weight error."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from quantscope.views.theme import INK, MARKERS, PALETTE, axes_or_new, by_projection, check_table, finish, label


def plot_error(data: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Each layer's signal-to-quantization-noise ratio by depth, from `weight_error`. Higher is better.

    Rounding to one format costs every layer about the same, so a point far below the rest is a layer with outliers,
    or one that was packed or scaled wrongly. The worst is named.
    """
    check_table(data, "weight_error", ("layer", "projection", "depth", "sqnr_db"))
    ax = axes_or_new(ax, 3.8)
    depth = pd.to_numeric(data["depth"])
    last = depth.max() + 1 if depth.notna().any() else 0  # a layer outside the blocks, such as the head, goes last
    shown = data.assign(depth=depth.fillna(last))[np.isfinite(data["sqnr_db"])]
    if shown.empty:
        return finish(ax, error_verdict(data), "", "", grid=None)

    for (kind, rows), color, marker in zip(by_projection(shown), PALETTE, MARKERS, strict=False):
        medians = rows.groupby("depth")["sqnr_db"].median()
        ax.plot(medians.index, medians, color=color, linewidth=1, alpha=0.55)
        ax.scatter(rows["depth"], rows["sqnr_db"], 16, color, marker=marker, label=label(kind, 16),
                   linewidths=0, zorder=3, rasterized=len(shown) > 2000)  # fmt: skip
    worst = shown.loc[shown["sqnr_db"] == shown["sqnr_db"].min()].iloc[0]
    is_right = worst["depth"] > (shown["depth"].min() + shown["depth"].max()) / 2
    ax.annotate(
        label(worst["layer"], 56),
        (worst["depth"], worst["sqnr_db"]),
        xytext=(-5 if is_right else 5, -5),
        textcoords="offset points",
        horizontalalignment="right" if is_right else "left",
        verticalalignment="top",
        fontsize=8.5,
        color=INK,
    )
    ax.margins(x=0.02, y=0.12)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.legend(frameon=False, fontsize=9, labelcolor=INK, loc="upper left", bbox_to_anchor=(1, 1), handletextpad=0.2)
    return finish(ax, error_verdict(data), "Depth (transformer block)", "Weight SQNR (dB), higher is better")


def error_verdict(data: pd.DataFrame) -> str:
    sqnr = data["sqnr_db"]
    finite = sqnr[np.isfinite(sqnr)]
    if (sqnr == np.inf).all():
        return "Every layer is exact"
    if finite.empty:
        return "No layer has a finite SQNR"
    subject = "SQNR" if len(finite) == len(sqnr) else f"In {len(finite)} of {len(sqnr)} layers, SQNR"
    return f"{subject} ranges from {finite.min():.1f} to {finite.max():.1f} dB"
