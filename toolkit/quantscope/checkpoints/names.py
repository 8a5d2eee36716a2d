"""What a layer's name says about its place in the model."""

import re

_RENAMED_PREFIXES = (
    ("language_model.model.", "model.language_model."),
    ("language_model.lm_head", "lm_head"),
    *((part, f"model.{part}") for part in ("vision_model.", "vision_tower.", "multi_modal_projector")),
)


def natural_key(name: str) -> list[tuple[int, str]]:
    """Sorts layer 2 before layer 10."""
    return [(len(part) if i % 2 else 0, part) for i, part in enumerate(re.split(r"(\d+)", name, flags=re.ASCII))]


def place(name: str) -> dict[str, str | int | None]:
    """The columns that every table by layer starts with. `depth` is the first number in the name."""
    number = re.search(r"(?:^|\.)(\d{1,6})(?:\.|$)", name, re.ASCII)
    words = [part for part in name.split(".") if not part.isdigit()]
    return {"layer": name, "projection": words[-1] if words else name, "depth": int(number[1]) if number else None}


def is_table(name: str) -> bool:
    """Whether a module or its tensor is named like an embedding or an output head."""
    parts = name.removesuffix(".weight").split(".")
    return "embed" in parts[-1] or parts[-1] in ("lm_head", "wte", "wpe", "shared") or parts == ["output"]


def is_router(name: str) -> bool:
    """Whether a module is named like the small layer that chooses experts. `gate_proj` is not."""
    parts = name.split(".")
    return parts[-1] in ("gate", "shared_expert_gate", "wg") or "router" in parts


def spellings(name: str) -> list[str]:
    """A module's name in a file, and what transformers 5 calls it or used to. A config may use either."""
    found = [name]
    for pair in _RENAMED_PREFIXES:
        found += [new + name.removeprefix(old) for old, new in (pair, pair[::-1]) if name.startswith(old)]
    return found


def is_read_directly(name: str) -> bool:
    """Whether transformers' code multiplies by this linear layer's `weight` rather than calling the layer."""
    return name.endswith((".dt_proj", ".gate.wg"))
