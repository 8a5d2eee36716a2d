"""NVIDIA ModelOpt's FP8 and NVFP4. Every scale is a multiplier.

FP8 has `weight` [N, K] and a scalar `weight_scale`. NVFP4 has `weight` uint8 [N, K/2], e4m3fn `weight_scale`
[N, K/16], and the global `weight_scale_2`. Both have a scalar `input_scale`, which in NVFP4 is the global one.
"""

from quantscope.checkpoints.dialects import common, kv
from quantscope.checkpoints.dialects.common import MISMATCH, Exclusions, Module, Tensors, choice, field
from quantscope.checkpoints.jsonfiles import Json
from quantscope.checkpoints.packing import Packing
from quantscope.checkpoints.spec import LayerSpec, Reading
from quantscope.errors import QuantscopeError
from quantscope.formats.schemes import NVFP4, SCHEMES

_ALGORITHMS = {"fp8": (SCHEMES["fp8"], "F8_E4M3"), "nvfp4": (NVFP4, "U8")}


def read(config: Json, tensors: Tensors) -> Reading:
    config = field(config, "quantization", dict) | config  # the side file nests its fields
    is_mixed = choice(config, "quant_algo", (*_ALGORITHMS, "mixed_precision")) == "mixed_precision"
    by_layer, excluded = field(config, "quantized_layers", dict), Exclusions(config, "exclude_modules", "ignore")
    cache = config.get("kv_cache_scheme")
    if isinstance(cache, dict):
        choice(cache, "num_bits", [8])
        choice(cache, "type", ["float"])
    declared = choice(config, "kv_cache_quant_algo", ("fp8", None)) is not None or bool(cache)

    def read_layer(module: Module) -> LayerSpec:
        excluded.check(module.name)
        own = config
        if is_mixed:
            parts = module.name.split(".")  # an entry may name a parent, such as a layer's experts
            parents = (".".join(parts[:count]) for count in range(len(parts), 0, -1))
            if (listed := next((parent for parent in parents if parent in by_layer), None)) is None:
                raise QuantscopeError(f"it is stored quantized, but quantized_layers does not list it. {MISMATCH}")
            own = field(by_layer, listed, dict)
        scheme, dtype = _ALGORITHMS[choice(own, "quant_algo", _ALGORITHMS)]
        if scheme is NVFP4:
            choice(own, "group_size", [16], 16)
        packing, (out, length) = Packing(scheme.element.bits), module.peek("weight", [dtype])
        shape = out, length * 8 // packing.bits
        scheme.check_width(shape[1])
        return module.finish(
            shape,
            scheme,
            codes=module.packed("weight", dtype, packing, shape),
            packing=packing,
            scales=module.scales("weight_scale", scheme, shape),
            global_scale=module.scalar("weight_scale_2") if scheme is NVFP4 else None,
            inputs=module.static_inputs(scheme),
        )

    rest, kv_scales = kv.split_off(tensors)
    reading = common.read_layers(common.by_module(rest), common.has_codes, read_layer)
    return kv.add(reading, kv_scales, rest, declared=declared, before_rope=False)
