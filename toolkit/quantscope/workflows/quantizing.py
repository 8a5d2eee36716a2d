"""Quantizing a float checkpoint into a new folder."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from quantscope.checkpoints import quark_export
from quantscope.checkpoints.checkpoint import Checkpoint, Source, open_checkpoint
from quantscope.checkpoints.names import is_read_directly, is_router, is_table, natural_key
from quantscope.checkpoints.tensors import FLOATS, Entry, StoredTensor
from quantscope.checkpoints.writer import check_destination, write_checkpoint
from quantscope.errors import QuantscopeError, check_choice
from quantscope.files import PathLike, as_path
from quantscope.formats.nearest import quantize
from quantscope.formats.schemes import MXFP4, Scheme, get_scheme
from quantscope.models.places import is_conv1d, module_at, places
from quantscope.models.skeleton import UnsupportedModelError, build_skeleton
from quantscope.progress import track


def quantize_checkpoint(
    source: Source,
    out: PathLike,
    scheme: str = "mxfp4",
    *,
    activations: str | None = None,
    scale_rule: str = "even",
    method: str = "rtn",
    dialect: str | None = None,
) -> Checkpoint:
    """Round a float checkpoint's linear layers to nearest, and write Quark's layout to a new or empty folder.

    Embeddings, the output head and expert routers stay in float. `activations` names a scheme that the layers' inputs
    are to be rounded to at run time. One tensor is in memory at a time. Returns the new checkpoint, open.
    """
    weights = get_scheme(scheme, scale_rule)
    inputs = None if activations is None else get_scheme(activations, scale_rule)
    if any(used is not None and used.name != MXFP4.name for used in (weights, inputs)):
        raise QuantscopeError(
            "This version writes checkpoints in mxfp4 only. qs.quantize makes single weights in any scheme."
        )
    check_choice("method", method, ("rtn",))
    check_choice("dialect to write", "quark" if dialect is None else dialect, ("quark",))
    out = as_path(out)
    check_destination(out)
    source = open_checkpoint(source)
    if source.layers:
        raise QuantscopeError(f"{source.name} is already quantized. Start from the float model.")

    chosen, excluded = _choose_layers(source)
    stored = [source._tensors[name] for name in sorted(source._tensors, key=natural_key)]
    entries = [entry for tensor in stored for entry in _plan(tensor, chosen, weights)]
    config = source._config | {"quantization_config": quark_export.write_config(weights, inputs, excluded)}
    write_checkpoint(out, config, entries, _convert(stored, chosen, weights), beside=source.path)
    return open_checkpoint(out)


def _choose_layers(source: Checkpoint) -> tuple[dict[str, bool], list[str]]:
    """The tensors to quantize, each with whether it lies transposed, and the linear layers left in float.

    The architecture says which matrices are linear layers. Where transformers lacks it, or keeps a module under
    another name, as it does experts, the name decides.
    """
    modules: dict[str, nn.Module | None] = {}
    head, excluded = None, set()
    with contextlib.suppress(UnsupportedModelError):
        model = build_skeleton(source, torch.float32)
        head = model.get_output_embeddings()
        modules = {
            key: module_at(model, to.module) if to.expert is None else None
            for key, to in places(model, source._tensors).items()
        }
        excluded = {name for name, module in model.named_modules() if module is head}  # a tied head is not in the file

    chosen = {}
    for name, dtype, shape in (tensor.entry for tensor in source._tensors.values()):
        if ".experts." in name and len(shape) == 3:
            raise QuantscopeError(f"{name} is a stack of experts, which this version cannot quantize.")
        if not (name.endswith(".weight") and len(shape) == 2 and dtype in FLOATS and 0 not in shape):
            continue
        layer = name.removesuffix(".weight")
        module = modules.get(name)
        if is_router(layer) or is_read_directly(layer) or (is_table(layer) if module is None else module is head):
            excluded.add(layer)
        elif module is None or isinstance(module, nn.Linear) or is_conv1d(module):
            chosen[name] = is_conv1d(module)
    if not chosen:
        raise QuantscopeError(f"{source.name} has no linear layer to quantize.")
    return chosen, sorted(excluded, key=natural_key)


def _plan(tensor: StoredTensor, chosen: dict[str, bool], scheme: Scheme) -> list[Entry]:
    name, _, shape = tensor.entry
    if name not in chosen:
        return [tensor.entry]
    layer = name.removesuffix(".weight")
    try:
        return quark_export.entries(layer, shape[::-1] if chosen[name] else shape, scheme)
    except QuantscopeError as error:
        raise QuantscopeError(f"{layer}: {error}") from None


def _convert(stored: list[StoredTensor], chosen: dict[str, bool], scheme: Scheme) -> Iterator[Tensor]:
    for tensor in track(stored, "Quantizing", "tensor"):
        if tensor.entry.name not in chosen:
            yield tensor.read()
            continue
        try:
            weight = quantize(tensor.read().T if chosen[tensor.entry.name] else tensor.read(), scheme)
        except QuantscopeError as error:
            raise QuantscopeError(f"{tensor.entry.name}: {error}") from None
        yield from (weight._packed.codes, weight._packed.scales)
