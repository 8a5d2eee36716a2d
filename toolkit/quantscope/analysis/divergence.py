"""How far a quantized model's predictions are from the float model's."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from quantscope.checkpoints.checkpoint import Source, open_checkpoint
from quantscope.errors import QuantscopeError, check_count
from quantscope.files import PathLike
from quantscope.models.loading import load_model
from quantscope.models.skeleton import UnsupportedModelError
from quantscope.models.text import Tokens, load_tokenizer, read_text, split_windows, tokenize
from quantscope.progress import track

WINDOW, MAX_TOKENS = 512, 4096
_CHUNK_LOGITS = 1 << 19


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """Averages over every scored position."""

    perplexity: float
    base_perplexity: float
    kl: float  # KL(base to quantized), in nats
    top1: float  # the share of positions at which both models rank the same token first
    positions: int

    def __repr__(self) -> str:
        figures = ", ".join(f"{name}={value:.5g}" for name, value in vars(self).items() if name != "positions")
        return f"Comparison({figures}, positions={self.positions})"


def compare(
    source: Source,
    base: Source,
    *,
    text: PathLike | None = None,
    tokens: Tokens | None = None,
    window: int = WINDOW,
    max_tokens: int = MAX_TOKENS,
    dtype: torch.dtype | None = None,
) -> Comparison:
    """Run both models on the same tokens, and score each next-token prediction.

    Give `text` (a string or a file) or `tokens` (ids), or neither for a bundled text. The first `max_tokens` are cut
    into separate windows. `dtype` defaults to float32, so that the figures show the quantization and nothing else.
    """
    check_count("window", window, 2)
    check_count("max_tokens", max_tokens, 2)
    if text is not None and tokens is not None:
        raise QuantscopeError("Give text or tokens, not both.")
    source, base = open_checkpoint(source), open_checkpoint(base)
    if tokens is None:
        text = read_text(text)
        tokens = tokenize(load_tokenizer(base, source), text, max_tokens)
    windows = split_windows(tokens, window, max_tokens)
    model, base_model = (load_model(checkpoint, dtype=dtype or torch.float32) for checkpoint in (source, base))
    return compare_models({source.name: model}, base_model, windows)[source.name]


@torch.inference_mode()
def compare_models(models: Mapping[str, Any], base: Any, windows: list[Tensor]) -> dict[str, Comparison]:
    """Score several models against one pass of the base. Only one window's logits exist at a time."""
    for model in (base, *models.values()):
        _check_scorable(model, windows)
    sums = {name: torch.zeros(4, dtype=torch.float64) for name in models}
    for ids in track(windows, "Scoring text", "window"):
        expected = _logits(base, ids)
        for name, model in models.items():
            sums[name] += score(_logits(model, ids), expected, ids[1:])

    positions = sum(len(ids) - 1 for ids in windows)
    results = {}
    for name, total in sums.items():
        loss, base_loss, kl, top1 = total / positions
        results[name] = Comparison(
            perplexity=float(loss.exp()),
            base_perplexity=float(base_loss.exp()),
            kl=float(kl),
            top1=float(top1),
            positions=positions,
        )
    return results


def score(logits: Tensor, base_logits: Tensor, targets: Tensor) -> Tensor:
    """Sums over positions, in float64: each model's loss, the KL from the base, and agreements on the first choice."""
    if logits.shape != base_logits.shape:
        sizes = f"{logits.shape[-1]:,} and {base_logits.shape[-1]:,}"
        raise QuantscopeError(f"The model and its base have different vocabularies, of {sizes} tokens.")
    total = torch.zeros(4, dtype=torch.float64)
    step = max(1, _CHUNK_LOGITS // logits.shape[-1])
    for ours, theirs, wanted in zip(logits.split(step), base_logits.split(step), targets.split(step), strict=True):
        log_q, log_p = (chunk.log_softmax(-1, dtype=torch.float64) for chunk in (ours, theirs))
        losses = [-log.gather(-1, wanted[:, None]).sum() for log in (log_q, log_p)]
        agree = (ours.argmax(-1) == theirs.argmax(-1)) & ~log_q[:, 0].isnan()
        p = log_p.exp()
        kl = log_p.sub_(log_q).masked_fill_(p == 0, 0).mul_(p).sum()
        total += torch.stack((*losses, kl, agree.sum()))
    return total


def _logits(model: Any, ids: Tensor) -> Tensor:
    logits: Tensor = model(input_ids=ids[None], use_cache=False).logits
    return logits[0, :-1]


def _check_scorable(model: Any, windows: list[Tensor]) -> None:
    if not model.can_generate() or getattr(model.config, "is_encoder_decoder", False):
        raise UnsupportedModelError(f"{type(model).__name__} is not a causal language model, so it has no perplexity.")
    config, ids = model.config.get_text_config(), torch.cat(windows)
    if (outside := ids[(ids < 0) | (ids >= config.vocab_size)]).numel():
        raise QuantscopeError(f"The token id {int(outside[0])} is outside the vocabulary of {config.vocab_size:,}.")
    longest, limit = max(map(len, windows)), getattr(config, "max_position_embeddings", None)
    if limit and longest > limit and not getattr(config, "rope_parameters", None):
        raise QuantscopeError(f"The model has {limit} positions, but a window has {longest}. Pass window={limit}.")
