"""Everything that a report shows, already measured."""

from dataclasses import dataclass, field

import pandas as pd

from quantscope.analysis.divergence import Comparison
from quantscope.analysis.size import Sizes

WEIGHTS_ONLY, WITH_ACTIVATIONS, AS_DECLARED = "Weights only", "Weights and activations", "As declared"


@dataclass(frozen=True)
class Quality:
    """The model beside its base, on text."""

    variants: dict[str, Comparison]
    declared: str  # the variant that the checkpoint asks for
    text: str  # what it was, in words
    window: int

    @property
    def main(self) -> Comparison:
        return self.variants[self.declared]


@dataclass(frozen=True)
class Results:
    name: str
    scheme: str
    origin: str  # how the checkpoint came to be, as a sentence
    summary: pd.DataFrame
    sizes: Sizes
    scales: pd.DataFrame
    tradeoff: pd.DataFrame
    machine: dict[str, str]
    slow_dense: bool  # torch has no instructions for the model's dtype here
    error: pd.DataFrame | None = None
    quality: Quality | None = None
    notices: list[str] = field(default_factory=list)  # for the top of the page
    omissions: list[str] = field(default_factory=list)  # what is left out, and why
