"""File dialects, one module each. A dialect's `read(config, tensors)` turns headers into layer specs."""

from collections.abc import Callable
from pathlib import Path

from quantscope.checkpoints.dialects import quark
from quantscope.checkpoints.folders import CONFIG
from quantscope.checkpoints.jsonfiles import Json, read_json
from quantscope.checkpoints.spec import Reading
from quantscope.checkpoints.tensors import FLOATS, StoredTensor
from quantscope.errors import QuantscopeError, some

FLOAT = "float"
READERS: dict[str, Callable[[Json, dict[str, StoredTensor]], Reading]] = {
    FLOAT: lambda config, tensors: Reading(),
    "quark": quark.read,
}
SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}

_CONFIG_KEYS = ("quantization_config", "compression_config", "quantization")
_PACKED_NAMES = ("qweight", "qzeros", "g_idx", "k_scale", "v_scale", "kv_scale", "input_scale", "output_scale")
_PACKED_PARTS = ("weight_scale", "weight_packed", "zero_point", "global_scale", "_quantizer.", "quant_state")


def recognize(folder: Path) -> tuple[str, Json]:
    """A folder's dialect and its whole config. Raises for a dialect that has no reader."""
    path = folder / CONFIG
    config = read_json(path) if path.exists() or path.is_symlink() else {}
    declared = _declaration(config)
    if declared is None:
        method = next((method for file, method in SIDE_FILES.items() if (folder / file).exists()), None)
        if method is None:
            return FLOAT, config
    elif not isinstance(declared, dict) or not isinstance(method := declared.get("quant_method"), str):
        raise QuantscopeError(f"{path} declares quantization but no quant_method, so its dialect is unknown.")
    dialect = method.strip().lower()
    if dialect == FLOAT or dialect not in READERS:
        raise QuantscopeError(
            f"{folder} is quantized in the {method!r} dialect, which this version does not read. "
            "It reads float checkpoints and Quark's MXFP4 exports."
        )
    return dialect, config


def read(dialect: str, config: Json, tensors: dict[str, StoredTensor]) -> Reading:
    reading = READERS[dialect](_declaration(config) or {}, tensors)
    if reading.problems:
        return reading
    consumed = {name for spec in reading.layers.values() for name in spec.tensor_names}
    if strays := [name for name, tensor in tensors.items() if name not in consumed and _looks_quantized(tensor)]:
        declared = f"no {CONFIG} beside them declares any" if dialect == FLOAT else "the config does not explain them"
        reading.problems.append(f"Some tensors belong to a quantization scheme, but {declared}: {some(strays)}.")
    elif dialect != FLOAT and not reading.layers:
        reading.problems.append(f"{CONFIG} declares {dialect} quantization, but no layer is stored quantized.")
    return reading


def _declaration(config: Json) -> Json | None:
    scopes = [scope for scope in (config, config.get("text_config")) if isinstance(scope, dict)]
    return next((scope[key] for scope in scopes for key in _CONFIG_KEYS if scope.get(key) is not None), None)


def _looks_quantized(tensor: StoredTensor) -> bool:
    name, dtype, _ = tensor.entry
    last = name.rpartition(".")[2]
    is_codes = dtype not in FLOATS and (dtype.startswith("F8") or last.endswith(("weight", "_blocks", "_scales")))
    return is_codes or last in _PACKED_NAMES or any(part in name for part in _PACKED_PARTS)
