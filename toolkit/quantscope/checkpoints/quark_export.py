"""The tensors and the config of an MXFP4 checkpoint in Quark's layout, for writing one."""

from quantscope.checkpoints.jsonfiles import Json
from quantscope.checkpoints.tensors import Entry
from quantscope.formats.schemes import Scheme


def entries(name: str, shape: tuple[int, ...], scheme: Scheme) -> list[Entry]:
    """The tensors of a quantized module: its codes, then its scales."""
    scheme.check_width(shape[1])
    codes = shape[0], shape[1] * scheme.element.bits // 8
    return [Entry(f"{name}.weight", "U8", codes), Entry(f"{name}.weight_scale", "U8", scheme.scale_shape(shape))]


def write_config(weights: Scheme, activations: Scheme | None, exclude: list[str]) -> Json:
    def spec(scheme: Scheme, dynamic: bool) -> Json:
        return {
            "dtype": "fp4",
            "qscheme": "per_group",
            "group_size": 32,
            "ch_axis": -1,
            "scale_format": "e8m0",
            "round_method": "half_even",
            "is_scale_quant": False,
            "block_size": None,
            "mx_element_dtype": None,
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
