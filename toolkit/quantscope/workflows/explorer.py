"""A notebook widget for looking at one layer at a time."""

import html
from typing import Any

from quantscope.analysis.error import matrices_error
from quantscope.analysis.scales import element_shares, scan
from quantscope.checkpoints.checkpoint import Source, open_checkpoint
from quantscope.errors import QuantscopeError, printable
from quantscope.models.pairing import float_twins
from quantscope.views import units
from quantscope.views.scales import plot_elements, plot_scale_map
from quantscope.views.theme import new_figure, render


def explore(source: Source, *, base: Source | None = None) -> Any:
    """An ipywidgets layer picker. It shows the layer's block scales and codes and, given the float model, its error.

    Only the chosen layer is read.
    """
    import ipywidgets as widgets

    checkpoint = open_checkpoint(source)
    specs = {matrix.name: matrix for spec in checkpoint._require_specs().values() for matrix in spec.matrices()}
    paired = {} if base is None else float_twins(checkpoint, open_checkpoint(base))
    twins = dict(zip(specs, (twin for layer in paired.values() for twin in layer), strict=False))
    picker = widgets.Dropdown(options=list(specs), description="Layer", layout={"width": "32em"})
    facts = widgets.HTML()
    picture = widgets.Image(format="png", layout={"width": "100%", "max_width": "900px"})

    def show(_: object = None) -> None:
        spec = specs[picker.value]
        try:
            weight = spec.load()
            told = f"{spec.shape[0]} × {spec.shape[1]} in {weight.scheme.upper()}, {units.size(weight.nbytes)}."
            if twins:
                error = matrices_error([spec], [twins[spec.name]])
                told += f" SQNR {units.decibels(error['sqnr_db'])}, largest error {units.digits(error['max_error'])}."
        except QuantscopeError as fault:  # an exception in a callback would leave the last layer's picture showing
            facts.value, picture.layout.display = html.escape(printable(str(fault))), "none"
            return
        figure = new_figure(3.8)
        left, right = figure.subplots(1, 2, width_ratios=(2, 1))
        log2_scales, zeros = scan(weight)
        plot_scale_map(log2_scales.numpy(), spec.shape, left)
        plot_elements(element_shares(weight), zeros / spec.weights, right)
        facts.value, picture.value, picture.layout.display = html.escape(told), render(figure, "png"), None

    picker.observe(show, names="value")
    show()
    return widgets.VBox([picker, facts, picture])
