"""KV-cache scales, in the spellings that are not a layer's own output scale.

Under an attention module they are `k_scale` and `v_scale`, `k_proj.k_scale` and `v_proj.v_scale`, or one `kv_scale`.
"""

from dataclasses import replace

from quantscope.checkpoints.dialects.common import Module, Tensors
from quantscope.checkpoints.spec import QuantizerSpec, Reading
from quantscope.errors import QuantscopeError, some
from quantscope.formats.elements import E4M3FN
from quantscope.formats.schemes import TENSOR, Scheme

SCHEME = Scheme(E4M3FN, TENSOR)
_HOLDERS = (".k_proj", ".v_proj", ".qkv_proj")


def split_off(tensors: Tensors) -> tuple[Tensors, dict[str, Tensors]]:
    """The other tensors, and the KV scales by attention module."""
    rest: Tensors = {}
    scales: dict[str, Tensors] = {}
    for name, tensor in tensors.items():
        owner, _, part = name.rpartition(".")
        parent = owner.rpartition(".")[0]
        if owner.endswith(_HOLDERS) or (owner.endswith(".attn") and parent.endswith("attn")):
            owner = parent
        if (
            part not in ("k_scale", "v_scale", "kv_scale")
            or scales.setdefault(owner, {}).setdefault(part, tensor) is not tensor
        ):
            rest[name] = tensor  # a scale that is stored twice is then reported, like any stray
    return rest, scales


def add(reading: Reading, scales: dict[str, Tensors], rest: Tensors, *, declared: bool, before_rope: bool) -> Reading:
    """Before RoPE they round the outputs of `k_proj` and `v_proj`. After it they belong to the cache."""
    if declared and not scales:
        reading.notes.append("The config declares an FP8 KV cache but the file has no KV scales, so none is applied.")
    alike = {_without_numbers(attention) for attention in scales}
    siblings = {name.partition(".k_proj.")[0] for name in rest if ".k_proj." in name} - scales.keys()
    if lacking := sorted(name for name in siblings if _without_numbers(name) in alike):
        reading.notes.append(f"Unlike the other layers, {some(lacking)} has no KV scales, so none is applied there.")
    for attention, parts in scales.items():
        module = Module(attention, parts)
        try:
            shared = module.scalar("kv_scale") if set(parts) == {"kv_scale"} else None
            keys, values = (QuantizerSpec(SCHEME, shared or module.scalar(part)) for part in ("k_scale", "v_scale"))
        except QuantscopeError as error:
            reading.problems.append(f"{attention}: {error}")
            continue
        outputs = {f"{attention}.k_proj": keys, f"{attention}.v_proj": values}
        if not (before_rope and all(f"{name}.weight" in rest for name in outputs)):
            reading.kv[attention] = keys, values
            continue
        for name, spec in outputs.items():
            if name not in reading.layers:
                reading.outputs[name] = spec
            else:
                reading.layers[name] = replace(reading.layers[name], outputs=spec)
    return reading


def _without_numbers(name: str) -> tuple[str, ...]:
    return tuple(part for part in name.split(".") if not part.isdigit())
