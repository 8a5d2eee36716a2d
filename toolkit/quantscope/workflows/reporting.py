"""The whole job: quantize if need be, measure, and write the page."""

import logging
import tempfile
from pathlib import Path

import torch

from quantscope.analysis.divergence import MAX_TOKENS, WINDOW, compare_models
from quantscope.analysis.error import weight_error
from quantscope.analysis.machine import describe_machine, emulates_bfloat16, installed_memory
from quantscope.analysis.scales import scale_stats
from quantscope.analysis.size import sizes
from quantscope.analysis.speed import tradeoff
from quantscope.checkpoints.checkpoint import Checkpoint, Source, open_checkpoint
from quantscope.errors import QuantscopeError
from quantscope.files import PathLike, as_path, check_writable, staged
from quantscope.formats.schemes import get_scheme
from quantscope.layers.quantizer import Quantizer
from quantscope.models.loading import load_model, with_activations
from quantscope.models.skeleton import UnsupportedModelError
from quantscope.models.text import TokenizerError, load_tokenizer, read_text, split_windows, text_file, tokenize
from quantscope.views.page import render_page
from quantscope.views.results import WEIGHTS_ONLY, WITH_ACTIVATIONS, Quality, Results
from quantscope.workflows.example import SAMPLE_NAME, SAMPLE_NOTICE
from quantscope.workflows.quantizing import quantize_checkpoint

log = logging.getLogger(__name__)

_NO_BASE = (
    "Error by layer, perplexity, KL and top-1 agreement are left out, because they need the float model and no base "
    "was given. Pass it with --base."
)


def report(
    source: Source,
    out: PathLike = "report.html",
    *,
    base: Source | None = None,
    scheme: str = "mxfp4",
    text: PathLike | None = None,
) -> Path:
    """Write one self-contained HTML page about a checkpoint, and return its path.

    A float `source` is first quantized to `scheme` in a temporary folder, and serves as its own base. `text` is what
    perplexity and KL are scored on: a string, a file, or by default a bundled text.
    """
    out, scheme = as_path(out), get_scheme(scheme).name
    words, file = read_text(text), text_file(text)
    source, base = open_checkpoint(source), None if base is None else open_checkpoint(base)
    _check_destination(out, [checkpoint for checkpoint in (source, base) if checkpoint], file)
    if base is not None and base.layers:
        raise QuantscopeError(f"The base must be a float model, but {base.name} is quantized.")

    with tempfile.TemporaryDirectory(prefix="quantscope-") as scratch:
        if source.layers:
            checkpoint = source
            origin = f"A checkpoint in the {source.dialect} dialect" + (
                f", compared with {base.name}." if base else "."
            )
        else:
            log.info("Quantizing %s to %s", source.name, scheme.upper())
            checkpoint, base = quantize_checkpoint(source, scratch, scheme), base or source
            checkpoint.name = source.name
            origin = 'Quantized for this report by rounding to nearest, with the scale rule "even".'
        described = (
            "the model-written English text that comes with quantscope"
            if text is None
            else file.name
            if file
            else "the given text"
        )
        results = _measure(checkpoint, base, origin, words, described, source.name == SAMPLE_NAME)

    log.info("Drawing the page")
    page = render_page(results)
    with staged(out.resolve()) as draft:
        draft.write_text(page, encoding="utf-8")
    return out


def _check_destination(out: Path, checkpoints: list[Checkpoint], text: Path | None) -> None:
    """Before the work rather than after it. An earlier report may be replaced, but never an input."""
    check_writable(out)
    if not out.exists():
        return
    if not out.is_file():
        raise QuantscopeError(f"{out} is a folder or a device. Name the file to write, such as report.html.")
    inputs = {file for checkpoint in checkpoints for file in checkpoint._files} | ({text} if text else set())
    if any(out.samefile(file) for file in inputs):
        raise QuantscopeError(f"{out} is one of the inputs, which are never overwritten. Name another file.")


def _measure(
    checkpoint: Checkpoint, base: Checkpoint | None, origin: str, text: str, text_name: str, is_sample: bool
) -> Results:
    log.info("Reading the scales")
    summary, scales = checkpoint.summary(), scale_stats(checkpoint)
    error, quality, omissions = None, None, list(checkpoint._reading.notes)
    if base is None:
        omissions.append(_NO_BASE)
    else:
        log.info("Comparing the weights with the float model's")
        error = weight_error(checkpoint, base)
        try:
            quality = _score(checkpoint, base, text, text_name)
        except (TokenizerError, UnsupportedModelError) as reason:
            omissions.append(f"Perplexity, KL and top-1 agreement are left out. {reason}")
    log.info("Timing the three modes")
    return Results(
        name=checkpoint.name,
        schemes=dict(zip(summary["layer"], (spec.scheme for spec in checkpoint._specs.values()), strict=True)),
        rescaled=checkpoint._reading.rescaled,
        origin=origin,
        summary=summary,
        sizes=sizes(checkpoint),
        scales=scales,
        tradeoff=tradeoff(checkpoint),
        machine=describe_machine(),
        slow_dense=checkpoint._dtype is torch.bfloat16 and emulates_bfloat16(),
        error=error,
        quality=quality,
        notices=[SAMPLE_NOTICE] if is_sample else [],
        omissions=omissions,
    )


def _score(checkpoint: Checkpoint, base: Checkpoint, text: str, text_name: str) -> Quality:
    """As declared; without quantized activations; and, where an MX checkpoint has none, with them."""
    tokens = tokenize(load_tokenizer(base, checkpoint), text, MAX_TOKENS)
    _check_memory(checkpoint, base)
    log.info("Scoring %s tokens", f"{len(tokens):,}")
    model, base_model = (load_model(source, dtype=torch.float32) for source in (checkpoint, base))
    specs = checkpoint._specs.values()
    models = {WEIGHTS_ONLY: model}
    declared = WITH_ACTIVATIONS if any(isinstance(module, Quantizer) for module in model.modules()) else WEIGHTS_ONLY
    if declared == WITH_ACTIVATIONS:
        models = {WEIGHTS_ONLY: with_activations(model, False), WITH_ACTIVATIONS: model}
    elif all(spec.scheme.is_mx for spec in specs):
        models[WITH_ACTIVATIONS] = with_activations(model, True)
    window = min(WINDOW, getattr(model.config.get_text_config(), "max_position_embeddings", None) or WINDOW)
    variants = compare_models(models, base_model, split_windows(tokens, window, MAX_TOKENS))
    return Quality(variants, declared, text_name, window)


def _check_memory(checkpoint: Checkpoint, base: Checkpoint) -> None:
    """Both models must fit at once. Better to say so than to be killed with nothing written."""
    split = sizes(checkpoint)
    needed = split.packed + (base.nbytes + split.total - split.packed) * 4 // base._dtype.itemsize
    installed = installed_memory()
    if installed and needed > 0.8 * installed:
        raise UnsupportedModelError(
            f"In float32 the models need {needed / 1e9:.0f} GB, but this machine has {installed / 1e9:.0f} GB."
        )
