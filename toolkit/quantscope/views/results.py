"""Everything that a report shows, already measured."""

from dataclasses import dataclass, field

import pandas as pd

from quantscope.analysis.divergence import Comparison
from quantscope.analysis.size import Sizes
from quantscope.formats.schemes import Scheme

WEIGHTS_ONLY, WITH_ACTIVATIONS = "Weights only", "Weights and activations"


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
    schemes: dict[str, Scheme]  # by layer
    rescaled: bool  # the producer moved scales between layers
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

    @property
    def scheme(self) -> str:
        """For a title."""
        names = sorted({scheme.name.upper().replace("_", " ") for scheme in self.schemes.values()})
        return " and ".join(names) if len(names) < 3 else f"{len(names)} formats"

    @property
    def sharing(self) -> str:
        return " or ".join(dict.fromkeys(scheme.sharing() for scheme in self.schemes.values()))
