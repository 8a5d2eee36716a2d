"""Filling a skeleton from a checkpoint, without the float form of a quantized weight ever existing."""

import copy
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from quantscope.checkpoints.checkpoint import Checkpoint, Source, open_checkpoint
from quantscope.checkpoints.jsonfiles import read_json
from quantscope.checkpoints.spec import LayerSpec
from quantscope.checkpoints.tensors import FLOATS, StoredTensor
from quantscope.errors import QuantscopeError, check_choice, some, suggest
from quantscope.layers.linear import MODES, QuantLinear
from quantscope.models.skeleton import UnsupportedModelError, build_skeleton, places, rebuild_buffers
from quantscope.progress import track
from quantscope_kernels.ops import check_dtype

Device = torch.device | str | None

# Buffers that older releases of transformers saved, and that models now compute.
_OBSOLETE = re.compile(r"(rotary_emb\.inv_freq|position_ids|\.(attn|attention)\.(masked_)?bias)$")


def load_layer(source: Source, name: str, *, dequant: str = "runtime", dtype: torch.dtype | None = None) -> QuantLinear:
    """One layer, with its bias and the activation scheme that the checkpoint declares.

    `dtype` defaults to the checkpoint's own.
    """
    checkpoint = open_checkpoint(source)
    return build_layer(checkpoint._spec(name), dequant, dtype or checkpoint._dtype)


def build_layer(
    spec: LayerSpec, dequant: str, dtype: torch.dtype, device: Device = None, quantize_activations: bool = True
) -> QuantLinear:
    activations = spec.activations if quantize_activations else None
    bias = None if spec.bias is None else spec.bias.read()
    return QuantLinear(spec.load().to(device or "cpu"), bias, activations, dequant, dtype=dtype)


def load_model(
    source: Source,
    *,
    dequant: str | Mapping[str, str] = "runtime",
    dtype: torch.dtype | None = None,
    device: Device = None,
    quantize_activations: bool = True,
) -> Any:
    """A transformers model in eval mode, with a `QuantLinear` for each quantized layer. Float checkpoints load too.

    `dequant` is a mode, or a mapping from layer name to mode in which other layers get `"runtime"`. `dtype` defaults
    to the checkpoint's own, and `device` to the CPU.
    """
    checkpoint = open_checkpoint(source)
    modes = _modes(checkpoint, dequant)
    dtype, device = dtype or checkpoint._dtype, _usable(device)
    check_dtype(dtype)

    model = build_skeleton(checkpoint, dtype)
    paths, floats = _locate(model, checkpoint)
    for spec in checkpoint._specs.values():
        _check_replaceable(model, paths[spec.name], spec)
    slots = _match_slots(model, checkpoint, set(paths.values()), floats)
    rebuild_buffers(model, device)

    for spec in track(checkpoint._specs.values(), "Loading", "layer"):
        layer = build_layer(spec, modes[spec.name], dtype, device, quantize_activations)
        model.set_submodule(paths[spec.name], layer)
    for slot, names in slots:
        _fill(model, slot, names, floats, device)
    _attach_configs(model, checkpoint)
    return model.eval()


def with_activations(model: Any, quantized: bool) -> Any:
    """A second model on the same tensors, whose layers all round their inputs as their weights were, or none do."""
    shared = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
    twin = copy.deepcopy(model, shared)
    for layer in twin.modules():
        if isinstance(layer, QuantLinear):
            layer._activations = layer._scheme if quantized else None
    return twin


def _modes(checkpoint: Checkpoint, dequant: str | Mapping[str, str]) -> dict[str, str]:
    if not isinstance(dequant, Mapping):
        check_choice("dequant mode", dequant, MODES)
        return dict.fromkeys(checkpoint.layers, dequant)
    for name, mode in dequant.items():
        check_choice("dequant mode", mode, MODES)
        if name not in checkpoint._specs:
            raise QuantscopeError(
                f"dequant names {name!r}, which is no quantized layer.{suggest(name, checkpoint.layers)}"
            )
    return dict.fromkeys(checkpoint.layers, "runtime") | dict(dequant)


def _usable(device: Device) -> torch.device:
    try:
        return torch.empty(0, device=device or "cpu").device
    except (RuntimeError, AssertionError, ImportError) as error:  # torch raises each, for one back end or another
        raise QuantscopeError(f"The device {device!r} cannot be used: {error}") from error


def _locate(model: Any, checkpoint: Checkpoint) -> tuple[dict[str, str], dict[str, StoredTensor]]:
    """Each quantized layer's path in the model, and the other tensors under the model's names for them."""
    floats = checkpoint._unquantized
    found = places(model, [*floats, *(f"{name}.weight" for name in checkpoint.layers)])
    if converted := [key for key, place in found.items() if place.converted]:
        kind = "a mixture of experts" if ".experts." in converted[0] else "such a model"
        raise UnsupportedModelError(
            f"{type(model).__name__} rearranges {some(converted, 1)} as it loads. This version can read and analyse "
            f"the layers of {kind}, but cannot run it whole."
        )
    if len({place.name for place in found.values()}) < len(found):
        raise QuantscopeError(f"{checkpoint.name} stores one tensor of the model under two names.")
    paths = {name: found[f"{name}.weight"].name.removesuffix(".weight") for name in checkpoint.layers}
    return paths, {found[key].name: tensor for key, tensor in floats.items()}


def _check_replaceable(model: Any, name: str, spec: LayerSpec) -> None:
    try:
        module = model.get_submodule(name)
    except AttributeError:
        module = None
    # A subclass with its own forward, such as a router, would lose it.
    if not isinstance(module, nn.Linear) or type(module).forward is not nn.Linear.forward:
        raise UnsupportedModelError(f"{spec.name} is not a linear layer of {type(model).__name__}.")
    in_file, in_config = (spec.shape, spec.bias is not None), (tuple(module.weight.shape), module.bias is not None)
    if in_file != in_config:
        found, wanted = (f"{list(shape)} with {'a' if bias else 'no'} bias" for shape, bias in (in_file, in_config))
        raise QuantscopeError(f"{spec.name} is {found} in the file, but config.json makes it {wanted}.")


def _match_slots(
    model: Any, checkpoint: Checkpoint, quantized: set[str], floats: dict[str, StoredTensor]
) -> list[tuple[Tensor, list[str]]]:
    """Each float tensor of the model with its names, which are several where it is tied. Checked against the file."""
    state = model.state_dict(keep_vars=True)
    wanted = {name: slot for name, slot in state.items() if name.rpartition(".")[0] not in quantized}
    by_identity: dict[int, tuple[Tensor, list[str]]] = {}
    for name, slot in wanted.items():
        by_identity.setdefault(id(slot), (slot, []))[1].append(name)

    ignorable = [_OBSOLETE, *map(re.compile, model._keys_to_ignore_on_load_unexpected or ())]
    unused = [name for name in floats if name not in wanted and not any(known.search(name) for known in ignorable)]
    missing = [names[0] for _, names in by_identity.values() if not any(name in floats for name in names)]
    if unused or missing:
        faults = {"the file lacks": missing, "the model has no place for": unused}
        told = ", and ".join(f"{fault} {some(names)}" for fault, names in faults.items() if names)
        raise UnsupportedModelError(f"{checkpoint.name} does not fit {type(model).__name__}: {told}.")
    for name in wanted.keys() & floats.keys():
        entry, slot = floats[name].entry, wanted[name]
        if entry.shape != slot.shape or (entry.dtype in FLOATS) != slot.is_floating_point():
            raise QuantscopeError(f"{name} is {entry} in the file, but config.json makes it {list(slot.shape)}.")
    return list(by_identity.values())


def _fill(model: Any, slot: Tensor, names: list[str], floats: dict[str, StoredTensor], device: torch.device) -> None:
    """Tied names share one tensor, unless the file gives them different values."""
    strict = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    for_float16 = (getattr(model, "_keep_in_fp32_modules", None) or ()) if slot.dtype is torch.float16 else ()
    kept_wide = slot.is_floating_point() and any(f".{part}." in f".{names[0]}." for part in (*strict, *for_float16))

    def read(name: str) -> Tensor:
        value = floats[name].read().to(device, torch.float32 if kept_wide else slot.dtype)
        return nn.Parameter(value, requires_grad=False) if isinstance(slot, nn.Parameter) else value

    first = next(name for name in names if name in floats)
    shared = read(first)
    for name in names:
        own = read(name) if name in floats and name != first else shared
        module, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(module), attribute, shared if own is shared or torch.equal(own, shared) else own)


def _attach_configs(model: Any, checkpoint: Checkpoint) -> None:
    import transformers

    if declared := checkpoint._config.get("quantization_config"):
        model.config.quantization_config = copy.deepcopy(declared)  # so that save_pretrained labels what it writes
    path = checkpoint.path / "generation_config.json"
    if model.can_generate() and path.exists():
        try:
            model.generation_config = transformers.GenerationConfig.from_dict(read_json(path))
        except (ValueError, TypeError) as error:
            raise QuantscopeError(f"{path} is not a valid generation config: {error}") from error
