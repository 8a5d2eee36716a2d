"""A report's findings, in plain sentences and headline figures."""

import math
from typing import NamedTuple

import pandas as pd

from quantscope.analysis.error import sqnr_db
from quantscope.formats.schemes import Scheme
from quantscope.views import units
from quantscope.views.error import error_verdict
from quantscope.views.results import WEIGHTS_ONLY, Quality, Results
from quantscope.views.speed import speed_verdict, speedups

OUTLIER_DB = 2.0  # below the median layer


class Finding(NamedTuple):
    lead: str
    detail: str
    alarming: bool = False


class Headline(NamedTuple):
    label: str
    figure: str
    detail: str


def findings(results: Results) -> list[Finding]:
    found = [_size(results)]
    if results.quality is not None:
        found += _quality(results.quality)
    found.append(_speed(results))
    if results.error is not None:
        found.append(_error(results, results.error))
    return sorted(found, key=lambda finding: not finding.alarming)


def headlines(results: Results) -> list[Headline]:
    sizes, speedup = results.sizes, speedups(results.tradeoff, "load")
    shrink = f"{units.size(sizes.float_total)} → {units.size(sizes.total)}"
    figures = [Headline("Model size", f"{sizes.float_total / sizes.total:.2f}× smaller", shrink)]
    if results.quality is not None:
        main = results.quality.main
        figures += [
            Headline("Perplexity", units.digits(main.perplexity, 4), f"float: {units.digits(main.base_perplexity, 4)}"),
            Headline("Same next token", f"{main.top1:.1%}", f"KL {units.digits(main.kl)} nats"),
        ]
    else:
        figures.append(Headline("Bits a weight", f"{sizes.bits_per_weight:.2f}", "scales included"))
        if results.error is not None:
            figures.append(Headline("Weight SQNR", units.decibels(_overall_sqnr(results.error)), "all layers together"))
    rows = units.count(speedup.index[0], "row")
    return [*figures, Headline("Runtime against load", _pace(speedup.iloc[0]), f"{rows}, on this CPU")]


def _size(results: Results) -> Finding:
    sizes, rest = results.sizes, results.sizes.total - results.sizes.packed
    detail = (
        f"Its {units.count(len(results.summary), 'quantized layer')} shrink {sizes.expanded / sizes.packed:.2f}×, "
        f"to {sizes.bits_per_weight:.2f} bits a weight."
    )
    if rest > 0.005 * sizes.total:
        tables = "tied embedding stays" if sizes.tied else "embedding and output head stay"
        cause = f"its {tables} in {sizes.dtype}" if sizes.embeddings > 0.9 * rest else "other tensors stay in float"
        detail += (
            f" The whole shrinks less because {cause}: {units.size(rest)}, or {rest / sizes.total:.0%} of what remains."
        )
    lead = f"The model is {sizes.float_total / sizes.total:.2f}× smaller, at {units.size(sizes.total)}."
    return Finding(lead, detail)


def _quality(quality: Quality) -> list[Finding]:
    main = quality.main
    if not math.isfinite(main.base_perplexity):
        return [Finding("The float model's own output is not finite.", "Nothing can be compared with it.", True)]
    if not math.isfinite(main.perplexity + main.kl):
        return [
            Finding("The quantized model's output is not finite.", "It overflows, or holds NaN, on this text.", True)
        ]
    span = f"from {units.digits(main.base_perplexity, 4)} to {units.digits(main.perplexity, 4)}"
    detail = (
        f"The next-token distribution moves by a KL of {units.digits(main.kl)} nats, and the most likely token "
        f"changes at {1 - main.top1:.0%} of positions."
    )
    found = [Finding(f"Perplexity {_change(main.perplexity / main.base_perplexity)}, {span}.", detail)]
    for name, other in quality.variants.items():
        if name != quality.declared:
            action = "Leaving activations in float" if name == WEIGHTS_ONLY else "Quantizing the activations too"
            detail = f"KL would be {units.digits(other.kl)}, with {1 - other.top1:.0%} of first choices changed."
            found.append(Finding(f"{action} would make it {units.digits(other.perplexity, 4)}.", detail))
    return found


def _speed(results: Results) -> Finding:
    table = results.tradeoff
    held, speedup = table.groupby("mode")["bytes"].first(), speedups(table, "load")
    ends = [f"{_pace(speedup[batch])} at {units.count(batch, 'row')}" for batch in speedup.index[[0, -1]]]
    detail = (
        f"Running from the packed bytes holds {units.size(held['runtime'])}, against "
        f"{units.size(held['load'])} when the weights are expanded at load. "
        f"Packed is {ends[0]} and {ends[1]}."
    )
    if not table.attrs["tuned"]:
        detail += " This format has no tuned kernel, so the run-time figures are those of a slow path in plain torch."
    elif results.slow_dense:
        detail += " This CPU has no bfloat16 instructions, which slows the expanded weights at large batches."
    return Finding(f"{speed_verdict(table)}, on this CPU.", detail)


def _error(results: Results, error: pd.DataFrame) -> Finding:
    sqnr = error["sqnr_db"]
    worst = error.loc[sqnr == sqnr.min()].iloc[0]
    named = f"{worst['layer']}, at {units.decibels(worst['sqnr_db'])}"
    if results.rescaled:
        detail = (
            "The producer moved scales between layers, as AWQ does, so they differ from the float model's by design."
        )
        return Finding("Weight error overstates this checkpoint's loss.", f"{detail} Rely on perplexity and KL.")
    floors = error["layer"].map(lambda name: _least_explained_db(results.schemes[name]))
    if suspect := int((sqnr < floors).sum()):
        lowest = error.loc[(sqnr - floors).sort_values().index[0]]
        return Finding(
            f"Rounding does not explain the error in {suspect:,} of {units.count(len(error), 'layer')}.",
            f"The worst is {lowest['layer']}, at {units.decibels(lowest['sqnr_db'])}. The base may be another "
            "model, the producer may have rescaled or rotated the weights (AWQ, SmoothQuant), or the layer is damaged.",
            alarming=True,
        )
    together = f"All layers together have {units.decibels(_overall_sqnr(error))}."
    if outliers := int(
        (sqnr < sqnr.groupby(error["layer"].map(results.schemes).map(str)).transform("median") - OUTLIER_DB).sum()
    ):
        lead = f"Weight error stands out in {units.count(outliers, 'layer')}."
        return Finding(lead, f"That is over {OUTLIER_DB:g} dB below the median. The worst is {named}. {together}")
    return Finding("No layer stands out by weight error.", f"{error_verdict(error)}. {together}")


def _least_explained_db(scheme: Scheme) -> float:
    """Each bit is worth 6 dB. This leaves room for outliers, and for GPTQ, which adds weight error on purpose."""
    return min(6.0 * scheme.element.bits - (18 if scheme.element.is_integer else 12), 15.0)


def _overall_sqnr(error: pd.DataFrame) -> float:
    return sqnr_db(error["signal"].sum(), error["noise"].sum())


def _change(ratio: float) -> str:
    if ratio >= 2:
        return f"rises {units.digits(ratio)}×"
    return f"{'rises' if ratio >= 1 else 'falls'} {abs(ratio - 1):.1%}"


def _pace(speedup: float) -> str:
    factor = max(speedup, 1 / speedup)
    return "as fast" if factor < 1.05 else f"{factor:.1f}× {'faster' if speedup > 1 else 'slower'}"
