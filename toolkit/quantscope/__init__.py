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
    from quantscope.formats.nearest import quantize
    from quantscope.formats.weight import QuantizedWeight
    from quantscope.layers.experts import QuantExperts, StackedQuantLinear
    from quantscope.layers.fused import CrossAttentionQKV, FusedQuantLinear
    from quantscope.layers.linear import QuantLinear
    from quantscope.layers.modes import set_dequant
    from quantscope.models.building import load_layer
    from quantscope.models.loading import load_model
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
    "CrossAttentionQKV",
    "FallbackWarning",
    "FusedQuantLinear",
    "QuantExperts",
    "QuantLinear",
    "QuantizedWeight",
    "QuantscopeError",
    "StackedQuantLinear",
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
    "set_dequant",
    "tradeoff",
    "weight_error",
]

_HOMES = {
    "analysis.divergence": ("Comparison", "compare"),
    "analysis.error": ("weight_error",),
    "analysis.scales": ("scale_stats",),
    "analysis.speed": ("tradeoff",),
    "checkpoints.checkpoint": ("Checkpoint", "open"),
    "formats.weight": ("QuantizedWeight",),
    "formats.nearest": ("quantize",),
    "layers.experts": ("QuantExperts", "StackedQuantLinear"),
    "layers.fused": ("CrossAttentionQKV", "FusedQuantLinear"),
    "layers.modes": ("set_dequant",),
    "models.building": ("load_layer",),
    "layers.linear": ("QuantLinear",),
    "models.loading": ("load_model",),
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
