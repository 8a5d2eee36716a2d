"""The report as one HTML page, with no script and nothing to fetch."""

import base64
import datetime
from collections.abc import Callable
from typing import Any, NamedTuple

import jinja2
from matplotlib.axes import Axes

from quantscope.errors import printable
from quantscope.views import units
from quantscope.views.error import plot_error
from quantscope.views.findings import findings, headlines
from quantscope.views.results import Results
from quantscope.views.scales import plot_scales
from quantscope.views.speed import plot_size, plot_tradeoff
from quantscope.views.theme import new_figure, render

MOST_TABLE_ROWS = 1000


class Picture(NamedTuple):
    uri: str
    title: str


def render_page(results: Results) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("quantscope.views"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        size=units.size, duration=units.duration, digits=units.digits, decibels=units.decibels, log2=units.log2
    )
    error, table = results.error, results.tradeoff
    pictures = {
        "size": _picture(1.65, lambda ax: plot_size(results.sizes, results.scheme, ax)),
        "speed": _picture(3.7, lambda ax: plot_tradeoff(table, ax=ax)),
        "scales": _picture(3.9, lambda ax: plot_scales(results.scales, ax=ax)),
        "error": None if error is None else _picture(3.9, lambda ax: plot_error(error, ax=ax)),
    }
    return environment.get_template("report.html").render(
        r=results,
        findings=findings(results),
        headlines=headlines(results),
        pictures=pictures,
        modes={mode: rows.to_dict("records") for mode, rows in table.groupby("mode", sort=False)},
        fastest=table.groupby("batch")["seconds"].min().to_dict(),
        layers=_layer_rows(results),
        date=datetime.date.today().isoformat(),
    )


def _picture(height: float, draw: Callable[[Axes], Axes]) -> Picture:
    figure = new_figure(height)
    title = draw(figure.add_subplot()).get_title(loc="left")
    return Picture("data:image/svg+xml;base64," + base64.b64encode(render(figure, "svg")).decode(), title)


def _layer_rows(results: Results) -> list[dict[Any, Any]]:
    """The layers most worth a look first: by error, or without a base by the range of their scales."""
    table = results.summary.merge(results.scales.drop(columns=["projection", "depth"]), on="layer")
    if results.error is None:
        table["rank"] = table["log2_min"] - table["log2_max"]
    else:
        table = table.merge(results.error.drop(columns=["projection", "depth"]), on="layer")
        table["rank"] = table["sqnr_db"]
    return table.sort_values("rank", kind="stable").head(MOST_TABLE_ROWS).to_dict("records")
