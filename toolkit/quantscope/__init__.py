"""Look inside quantized LLM checkpoints.

The names in `__all__` are the public surface. Each is imported on first use, so that importing this package does
not import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from quantscope.errors import FallbackWarning, QuantscopeError
from quantscope.version import __version__

if TYPE_CHECKING:
    from quantscope.analysis.divergence import Comparison, compare
    from quantscope.analysis.error import weight_error
    from quantscope.analysis.scales import scale_stats
    from quantscope.analysis.speed import tradeoff
    from quantscope.checkpoints.checkpoint import Checkpoint, open
    from quantscope.formats.weight import QuantizedWeight, quantize
    from quantscope.layers.linear import QuantLinear
    from quantscope.models.loading import load_layer, load_model
    from quantscope.views.error import plot_error
    from quantscope.views.scales import plot_scales
    from quantscope.views.speed import plot_tradeoff
    from quantscope.workflows.example import example_model
    from quantscope.workflows.explorer import explore
    from quantscope.workflows.quantizing import quantize_checkpoint
    from quantscope.workflows.reporting import report

__all__ = [
    "Checkpoint",
    "Comparison",
    "FallbackWarning",
    "QuantLinear",
    "QuantizedWeight",
    "QuantscopeError",
    "__version__",
    "compare",
    "example_model",
    "explore",
    "load_layer",
    "load_model",
    "open",
    "plot_error",
    "plot_scales",
    "plot_tradeoff",
    "quantize",
    "quantize_checkpoint",
    "report",
    "scale_stats",
    "tradeoff",
    "weight_error",
]

_HOMES = {
    "analysis.divergence": ("Comparison", "compare"),
    "analysis.error": ("weight_error",),
    "analysis.scales": ("scale_stats",),
    "analysis.speed": ("tradeoff",),
    "checkpoints.checkpoint": ("Checkpoint", "open"),
    "formats.weight": ("QuantizedWeight", "quantize"),
    "layers.linear": ("QuantLinear",),
    "models.loading": ("load_layer", "load_model"),
    "views.error": ("plot_error",),
    "views.scales": ("plot_scales",),
    "views.speed": ("plot_tradeoff",),
    "workflows.example": ("example_model",),
    "workflows.explorer": ("explore",),
    "workflows.quantizing": ("quantize_checkpoint",),
    "workflows.reporting": ("report",),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            globals()[name] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
