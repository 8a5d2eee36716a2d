"""What is in a checkpoint, from its headers alone."""

from collections import Counter, defaultdict
from typing import Any

from quantscope.checkpoints.checkpoint import Checkpoint
from quantscope.checkpoints.names import is_table, natural_key
from quantscope.checkpoints.spec import LayerSpec

VERSION = 1


def contents(checkpoint: Checkpoint) -> dict[str, Any]:
    """What `quantscope inspect --json` prints. Every byte of every tensor is in exactly one kind."""
    specs, reading = checkpoint._specs.values(), checkpoint._reading
    alike: dict[tuple[Any, ...], list[LayerSpec]] = defaultdict(list)
    for spec in specs:
        alike[spec.scheme.name, spec.scheme.sharing(), spec.scheme.symmetric, spec.inputs and str(spec.inputs)].append(
            spec
        )
    keys = ("scheme", "scales", "symmetric", "activations")
    floats = sorted((tensor.entry for tensor in checkpoint._unquantized.values()), key=lambda e: natural_key(e.name))
    before_rope = [
        name for name in (*reading.outputs, *(s.name for s in specs if s.outputs)) if name.endswith("k_proj")
    ]
    return {
        "version": VERSION,
        "name": checkpoint.name,
        "dialect": checkpoint.dialect,
        "dtype": str(checkpoint._dtype).removeprefix("torch."),
        **_totals(list(specs)),
        "schemes": [dict(zip(keys, traits, strict=True)) | _totals(group) for traits, group in alike.items()],
        "kv_scales": {"before_rope": len(before_rope), "after_rope": len(reading.kv)},
        "total_bytes": checkpoint.nbytes,
        "bytes": dict(_bytes_by_kind(checkpoint)),
        "unquantized": [{"name": e.name, "dtype": e.dtype, "shape": list(e.shape), "bytes": e.nbytes} for e in floats],
        "notes": reading.notes,
    }


def _totals(specs: list[LayerSpec]) -> dict[str, Any]:
    weights, nbytes = sum(spec.weights for spec in specs), sum(spec.nbytes for spec in specs)
    return {"layers": len(specs), "weights": weights, "bits_per_weight": 8 * nbytes / weights if weights else None}


def _bytes_by_kind(checkpoint: Checkpoint) -> Counter[str]:
    kinds: dict[str, str] = {}
    for spec in checkpoint._specs.values():
        kinds |= {tensor.entry.name: kind for kind, tensors in spec.by_kind.items() for tensor in tensors}
        if spec.bias is not None:
            kinds[spec.bias.entry.name] = "biases"
    for name, tensor in checkpoint._unquantized.items():
        kinds[name] = "embeddings and head" if is_table(name) and len(tensor.entry.shape) == 2 else "other unquantized"
    totals: Counter[str] = Counter()
    for name in (*kinds, *(name for name in checkpoint._tensors if name not in kinds)):
        totals[kinds.get(name, "activation and KV scales")] += checkpoint._tensors[name].entry.nbytes
    return totals
