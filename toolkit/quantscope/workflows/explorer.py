"""A notebook widget for looking at one layer at a time."""

import html
from typing import Any

from quantscope.analysis.error import float_twin, layer_error
from quantscope.analysis.scales import element_shares, log2_scales
from quantscope.checkpoints.checkpoint import Source, open_checkpoint
from quantscope.errors import QuantscopeError, printable
from quantscope.views import units
from quantscope.views.scales import plot_elements, plot_scale_map
from quantscope.views.theme import new_figure, render


def explore(source: Source, *, base: Source | None = None) -> Any:
    """An ipywidgets layer picker. It shows the layer's block scales and codes and, given the float model, its error.

    Only the chosen layer is read.
    """
    import ipywidgets as widgets

    specs = open_checkpoint(source)._require_specs()
    float_model = None if base is None else open_checkpoint(base)
    picker = widgets.Dropdown(options=list(specs), description="Layer", layout={"width": "32em"})
    facts = widgets.HTML()
    picture = widgets.Image(format="png", layout={"width": "100%", "max_width": "900px"})

    def show(_: object = None) -> None:
        spec = specs[picker.value]
        try:
            weight = spec.load()
            told = f"{spec.shape[0]} × {spec.shape[1]} in {weight.scheme.upper()}, {units.size(weight.nbytes)}."
            if float_model is not None:
                error = layer_error(weight, float_twin(spec, float_model).read())
                told += f" SQNR {units.decibels(error['sqnr_db'])}, largest error {units.digits(error['max_error'])}."
        except QuantscopeError as fault:  # an exception in a callback would leave the last layer's picture showing
            facts.value, picture.layout.display = html.escape(printable(str(fault))), "none"
            return
        figure = new_figure(3.8)
        left, right = figure.subplots(1, 2, width_ratios=(2, 1))
        plot_scale_map(log2_scales(weight).numpy(), spec.scheme.group_size, left)
        plot_elements(element_shares(weight), right)
        facts.value, picture.value, picture.layout.display = html.escape(told), render(figure, "png"), None

    picker.observe(show, names="value")
    show()
    return widgets.VBox([picker, facts, picture])
