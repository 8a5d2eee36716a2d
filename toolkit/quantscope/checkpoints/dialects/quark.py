"""AMD Quark's native export, for MXFP4.

Under each quantized module, `weight` is uint8 [N, K/2] with the low nibble first, and `weight_scale` is e8m0 bytes
[N, K/32]. A module's tensors say whether it is quantized. The config says how, and is a cross-check.
"""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from quantscope.checkpoints.jsonfiles import Json
from quantscope.checkpoints.spec import LayerSpec, Reading
from quantscope.checkpoints.tensors import FLOATS, Entry, StoredTensor
from quantscope.errors import QuantscopeError
from quantscope.formats.schemes import MXFP4, Scheme, get_scheme

T = TypeVar("T")

_UNREAD = "This version reads Quark's MXFP4 only."
_MISMATCH = "The file is damaged or config.json belongs to another export."
# The fields that make a tensor spec MXFP4. The first value of each is the one written; None allows it to be absent.
_MXFP4_SPEC: dict[str, tuple[object, ...]] = {
    "dtype": ("fp4",),
    "qscheme": ("per_group",),
    "group_size": (32,),
    "ch_axis": (-1,),
    "scale_format": ("e8m0",),
    "round_method": ("half_even", None),
    "is_scale_quant": (False, None),
    "block_size": (None,),
    "mx_element_dtype": (None,),
}
# Algorithms that are folded into the stored tensors, and the switches that leave a rotation to do at run time.
_FOLDED = ("awq", "gptq", "gptaq", "qronos", "autoround", "smooth", "autosmoothquant", "rotation", "quarot")
_ONLINE = ("online_r1_rotation", "r3", "r4", "online_had", "online-had")


def read(config: Json, tensors: dict[str, StoredTensor]) -> Reading:
    reading = Reading()
    try:
        rules = _Rules(config)
    except QuantscopeError as error:
        return Reading(problems=[str(error)])
    modules: dict[str, dict[str, StoredTensor]] = {}
    for name, tensor in tensors.items():
        module, _, part = name.rpartition(".")
        modules.setdefault(module, {})[part] = tensor
    for name, parts in modules.items():
        if "weight_scale" in parts or ("weight" in parts and parts["weight"].entry.dtype not in FLOATS):
            try:
                reading.layers[name] = _read_layer(name, parts, *rules.schemes_of(name))
            except QuantscopeError as error:
                reading.problems.append(f"{name}: {error}")
    return reading


def entries(name: str, shape: tuple[int, ...], scheme: Scheme) -> list[Entry]:
    """The tensors of a quantized module: its codes, then its scales."""
    codes, scales = scheme.packed_shapes(*shape)
    return [Entry(f"{name}.weight", "U8", codes), Entry(f"{name}.weight_scale", "U8", scales)]


def write_config(weights: Scheme, activations: Scheme | None, exclude: list[str]) -> Json:
    def spec(scheme: Scheme, dynamic: bool) -> Json:
        return {field: values[0] for field, values in _MXFP4_SPEC.items()} | {
            "is_dynamic": dynamic,
            "observer_cls": "PerBlockMXObserver",
            "scale_calculation_mode": scheme.scale_rule,
            "scale_type": "float",
            "symmetric": None,
        }

    return {
        "quant_method": "quark",
        "quant_mode": "eager_mode",
        "version": "0.13",  # the release whose layout this is
        "global_quant_config": {
            "weight": spec(weights, dynamic=False),
            "input_tensors": activations and spec(activations, dynamic=True),
            "output_tensors": None,
            "bias": None,
            "target_device": None,
        },
        "exclude": exclude,
        "layer_quant_config": {},
        "layer_type_quant_config": {},
        "kv_cache_quant_config": {},
        "kv_cache_post_rope": False,
        "softmax_quant_spec": None,
        "algo_config": None,
        "export": {
            "weight_format": "real_quantized",
            "pack_method": "reorder",
            "kv_cache_group": [],
            "min_kv_scale": 0.0,
            "weight_merge_groups": None,
        },
    }


class _Rules:
    """The config's say on each layer. Precedence: exclude, the first matching override, the layer's type, global."""

    def __init__(self, config: Json) -> None:
        export = _field(config, "export", dict)
        if (stored := export.get("weight_format", "real_quantized")) != "real_quantized":
            raise QuantscopeError(f"The export's weight_format is {stored!r:.40}. Only real_quantized is read.")
        if (packing := export.get("pack_method")) not in ("reorder", "order", None):  # alike for FP4
            raise QuantscopeError(f"The export's pack_method is {packing!r:.40}. Only reorder and order are read.")
        for key in ("kv_cache_quant_config", "softmax_quant_spec"):
            if config.get(key):
                raise QuantscopeError(f"The config quantizes attention itself ({key}). {_UNREAD}")
        algorithms = config.get("algo_config") or []
        for algorithm in algorithms if isinstance(algorithms, list) else [algorithms]:
            name = algorithm.get("name") if isinstance(algorithm, dict) else algorithm
            if not isinstance(algorithm, dict) or name not in _FOLDED or any(map(algorithm.get, _ONLINE)):
                raise QuantscopeError(f"algo_config has {name!r:.40}, which may need a step at run time. {_UNREAD}")

        by_type = _field(config, "layer_type_quant_config", dict)
        if others := set(by_type) - {"Linear"}:
            raise QuantscopeError(f"layer_type_quant_config quantizes {', '.join(sorted(others))}. {_UNREAD}")
        self.default = by_type.get("Linear", config.get("global_quant_config"))
        self.overrides = _field(config, "layer_quant_config", dict)
        if pattern := next((key for key in self.overrides if key.startswith("re:")), None):
            raise QuantscopeError(
                f"layer_quant_config has the regular expression {pattern!r:.60}. Only globs are read."
            )
        self.excluded = {str(entry) for entry in _field(config, "exclude", list)}
        self.excluded_globs = [entry for entry in self.excluded if set(entry) & set("*?[")]

    def schemes_of(self, name: str) -> tuple[Scheme, Scheme | None]:
        if name in self.excluded or any(fnmatchcase(name, glob) for glob in self.excluded_globs):
            raise QuantscopeError(f"it is stored quantized, but the config's exclude list names it. {_MISMATCH}")
        layer = next((layer for glob, layer in self.overrides.items() if fnmatchcase(name, glob)), self.default)
        if not isinstance(layer, dict) or layer.get("weight") is None:
            raise QuantscopeError(f"it is stored quantized, but the config gives it no weight scheme. {_MISMATCH}")
        for key in ("output_tensors", "bias"):
            if layer.get(key) is not None:
                raise QuantscopeError(f"the config quantizes its {key}. {_UNREAD}")
        weights, inputs = _scheme(layer, "weight"), layer.get("input_tensors")
        if inputs is None:
            return weights, None
        activations = _scheme(layer, "input_tensors")
        if inputs.get("is_dynamic") is not True:
            raise QuantscopeError(f"its input_tensors have static scales. {_UNREAD}")
        return weights, activations


def _scheme(layer: Json, key: str) -> Scheme:
    spec = layer[key]
    if not isinstance(spec, dict):
        raise QuantscopeError(f"its {key} spec has several stages or is malformed. {_UNREAD}")
    for field, allowed in _MXFP4_SPEC.items():
        value = spec.get(field)
        if value not in allowed and (key, field, value) != ("weight", "ch_axis", 1):  # a matrix's last axis
            raise QuantscopeError(f"its {key} spec has {field} {value!r:.40}, not {allowed[0]!r}. {_UNREAD}")
    return get_scheme(MXFP4, spec.get("scale_calculation_mode"))


def _read_layer(name: str, parts: dict[str, StoredTensor], scheme: Scheme, activations: Scheme | None) -> LayerSpec:
    for part in ("weight", "weight_scale"):
        if part not in parts:
            raise QuantscopeError(f"its {part} tensor is missing. {_MISMATCH}")
    if extra := sorted(set(parts) - {"weight", "weight_scale", "bias"}):
        raise QuantscopeError(f"it has tensors that MXFP4 does not use: {', '.join(extra)}. {_MISMATCH}")
    codes, scales, bias = parts["weight"], parts["weight_scale"], parts.get("bias")
    if codes.entry.dtype != "U8" or len(codes.entry.shape) != 2 or 0 in codes.entry.shape:
        raise QuantscopeError(f"weight is {codes.entry}, but MXFP4 codes are U8 [out, in / 2]. {_MISMATCH}")
    shape = codes.entry.shape[0], codes.entry.shape[1] * 8 // scheme.element.bits
    wanted = entries(name, shape, scheme)[1]
    if scales.entry.dtype not in ("U8", "F8_E8M0") or scales.entry.shape != wanted.shape:
        raise QuantscopeError(
            f"weight_scale is {scales.entry}, but {shape[1]} inputs in groups of {scheme.group_size} need {wanted}. "
            f"{_MISMATCH}"
        )
    if bias is not None and (bias.entry.dtype not in FLOATS or bias.entry.shape != shape[:1]):
        raise QuantscopeError(f"bias is {bias.entry}, but {shape[0]} outputs need a float [{shape[0]}]. {_MISMATCH}")
    return LayerSpec(name, shape, scheme, activations, codes, scales, bias)


def _field(config: Mapping[str, Any], key: str, kind: type[T]) -> T:
    """An optional list or object, empty where it is absent or null."""
    value = config.get(key)
    if value is None:
        return kind()
    if not isinstance(value, kind):
        raise QuantscopeError(f"The config's {key} should be a {kind.__name__}, but is {value!r:.60}.")
    return value
