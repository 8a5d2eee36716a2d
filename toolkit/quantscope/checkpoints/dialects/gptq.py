"""GPTQ, as AutoGPTQ and GPTQModel write it.

`qweight` is int32 [K * bits / 32, N], a bit stream along K. `qzeros` is int32 [G, N * bits / 32], a stream along N.
`scales` is [G, N], and `g_idx` gives each input's group. v1 stores each zero point less one, and v2 as it is.
"""

from quantscope.checkpoints.dialects import common
from quantscope.checkpoints.dialects.common import MISMATCH, Module, Tensors, choice, field, size
from quantscope.checkpoints.jsonfiles import Json
from quantscope.checkpoints.packing import Packing
from quantscope.checkpoints.spec import LayerSpec, Reading
from quantscope.errors import QuantscopeError
from quantscope.formats.elements import INTEGERS
from quantscope.formats.schemes import CHANNEL, Scheme


def read(config: Json, tensors: Tensors) -> Reading:
    if config.get("is_marlin_format"):
        raise QuantscopeError("its weights are Marlin-packed (is_marlin_format), which this version does not read.")
    labels = {choice(config, key, ("gptq", "gptq_v2")) for key in ("checkpoint_format", "format") if config.get(key)}
    if len(labels) > 1:
        raise QuantscopeError("the config's checkpoint_format and format disagree on how zero points are stored.")
    choice(config, "pack_dtype", ("int32", "torch.int32"), "int32")
    for key in ("adapter", "rotation"):
        if config.get(key):
            raise QuantscopeError(f"the config has a run-time {key}, which this version does not apply.")
    dynamic = field(config, "dynamic", dict)
    rules = sorted(dynamic, key=lambda key: not key.startswith("-:"))  # exclusions first, then in order

    def read_layer(module: Module) -> LayerSpec:
        rule = next((key for key in rules if common.matches_regex(_pattern(key), module.name)), None)
        if rule is not None and rule.startswith("-:"):
            raise QuantscopeError(
                f"it is stored quantized, but the config's dynamic rule {rule!r} excludes it. {MISMATCH}"
            )
        return _read_layer(
            module, config | ({} if rule is None else field(dynamic, rule, dict)), "gptq_v2" not in labels
        )

    return common.read_layers(
        common.by_module(tensors), lambda parts: bool({"qweight", "qzeros"} & parts.keys()), read_layer
    )


def _pattern(rule: str) -> str:
    return rule[2:] if rule.startswith(("+:", "-:")) else rule


def _read_layer(module: Module, config: Json, is_v1: bool) -> LayerSpec:
    bits, group = choice(config, "bits", INTEGERS), config.get("group_size", -1)
    block = CHANNEL if group == -1 else (1, size(group, "group_size"))
    scheme = Scheme(INTEGERS[bits], block, symmetric=choice(config, "sym", (True, False), True))
    words, out = module.peek("qweight", ["I32"])
    shape = out, module.peek("g_idx", ("I32", "I64"), ndim=1)[0] if "g_idx" in module.parts else words * 32 // bits
    if config.get("desc_act") and block != CHANNEL and "g_idx" not in module.parts:
        raise QuantscopeError(f"the config says desc_act, but its g_idx tensor is missing. {MISMATCH}")
    is_autogptqs = not any(map(config.get, ("checkpoint_format", "format", "meta")))
    packing = Packing(bits, transposed=True)
    zeros_packing = Packing(bits, along_out=True, transposed=True, minus_one=is_v1, overwrites=is_autogptqs)
    return module.finish(
        shape,
        scheme,
        codes=module.packed("qweight", "I32", packing, shape),
        packing=packing,
        scales=module.scales("scales", scheme, shape, transposed=True),
        scales_transposed=True,
        zeros=module.packed("qzeros", "I32", zeros_packing, scheme.scale_shape(shape)),
        zeros_packing=zeros_packing,
        g_idx=module.g_idx("g_idx", shape[1]),
    )
