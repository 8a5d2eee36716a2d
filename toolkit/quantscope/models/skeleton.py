"""A checkpoint's architecture on the meta device, from transformers' own code only."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from quantscope.checkpoints.checkpoint import Checkpoint
from quantscope.checkpoints.names import natural_key
from quantscope.errors import QuantscopeError


class UnsupportedModelError(QuantscopeError):
    """The checkpoint's layers can be read, but it cannot be run as a whole model."""


def build_skeleton(checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
    """The model with no memory behind any parameter or buffer."""
    import transformers

    fields = _inert(checkpoint._config)
    kind = fields.get("model_type")
    if not isinstance(kind, str):
        raise UnsupportedModelError(f"{checkpoint.name} has no config.json with a model_type to build a model from.")
    if kind not in transformers.CONFIG_MAPPING:
        raise UnsupportedModelError(
            f"{checkpoint.name} is a {kind!r} model, which transformers {transformers.__version__} does not have. "
            "A checkpoint's own code is never run."
        )
    for scope in (fields, *(value for value in fields.values() if isinstance(value, dict))):
        depth = scope.get("num_hidden_layers")
        if isinstance(depth, int) and depth > len(checkpoint._tensors):
            raise QuantscopeError(
                f"{checkpoint.name}: config.json declares {depth:,} layers, more than it has tensors."
            )
    try:
        config = transformers.CONFIG_MAPPING[kind].from_dict(fields)
        with torch.device("meta"):
            return _model_class(config)._from_config(config, dtype=dtype)
    except Exception as error:  # a config can break a model's constructor in any way
        raise UnsupportedModelError(f"transformers cannot build {checkpoint.name} from its config: {error}") from error


class Place(NamedTuple):
    """Where a tensor of the file goes in the model."""

    name: str
    converted: bool  # transformers would also stack, split, transpose or permute it


def places(model: Any, keys: Iterable[str]) -> dict[str, Place]:
    """By transformers' own mapping, since a file's names can differ from the modules'."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, rename_source_key

    steps = get_model_conversion_mapping(model)
    converters = [step for step in steps if isinstance(step, WeightConverter)]
    renamings = [step for step in steps if not isinstance(step, WeightConverter)]
    state, found = model.state_dict(), {}
    for key in sorted(keys, key=natural_key):
        name, converter = rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        found[key] = Place(key, False) if name not in state and key in state else Place(name, converter is not None)
    return found


def rebuild_buffers(model: Any, device: torch.device) -> None:
    """Compute the buffers that no file holds, such as RoPE's frequencies. Call it while parameters are still meta."""
    rebuilt = {}
    for prefix, module in model.named_modules():
        for name in module._non_persistent_buffers_set:
            if (buffer := module._buffers.get(name)) is not None:
                marker = torch.nan if buffer.is_floating_point() else 0
                module._buffers[name] = torch.full(buffer.shape, marker, dtype=buffer.dtype, device=device)
                rebuilt[f"{prefix}.{name}".lstrip(".")] = module, name
    model.initialize_weights()
    for path, (module, name) in rebuilt.items():
        if module._buffers[name].isnan().any():
            raise UnsupportedModelError(f"transformers did not compute the buffer {path} of {type(model).__name__}.")


def _model_class(config: Any) -> Any:
    import transformers

    for name in config.architectures or ():
        named: Any = getattr(transformers, name, None)
        if getattr(named, "config_class", None) is type(config) and issubclass(named, transformers.PreTrainedModel):
            return named
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def _inert(config: dict[str, Any]) -> dict[str, Any]:
    """The config without the keys that could make transformers fetch code or run a quantizer of its own."""
    return {
        key: _inert(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not (key.startswith("_") or "implementation" in key or key in ("auto_map", "quantization_config"))
    }
