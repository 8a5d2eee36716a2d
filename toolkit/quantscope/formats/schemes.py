"""A scheme: an element format, how many elements share a scale, and the rule that chooses that scale."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from quantscope.errors import QuantscopeError, check_choice
from quantscope.formats.elements import E2M1, Element

SCALE_BIAS = 127  # an e8m0 byte b means 2^(b - 127)

# With a block's largest magnitude written f * 2^e, 1 <= f < 2, its scale is 2^(e - emax), or one step more.
# A rule gives the integer that, added to f's 23 mantissa bits, overflows exactly when that step is taken.
SCALE_RULES: dict[str, Callable[[Element], int]] = {
    "even": lambda element: 1 << (22 - element.mantissa_bits),  # f would round to 2: from 1.75 for e2m1
    "floor": lambda element: 0,  # never: the rule of the OCP MX specification
    "ceil": lambda element: (1 << 23) - 1,  # f > 1
}


@dataclass(frozen=True)
class Scheme:
    name: str
    element: Element
    group_size: int
    scale_rule: str = "even"

    @property
    def carry(self) -> int:
        return SCALE_RULES[self.scale_rule](self.element)

    def packed_shapes(self, rows: int, width: int) -> tuple[tuple[int, int], tuple[int, int]]:
        """The shapes of the code bytes and the scale bytes for a weight [rows, width]."""
        if width % self.group_size:
            raise QuantscopeError(
                f"{self.name} shares a scale among {self.group_size} inputs, but the input width is {width}, "
                f"which {self.group_size} does not divide."
            )
        return (rows, width * self.element.bits // 8), (rows, width // self.group_size)

    def __str__(self) -> str:
        return self.name


MXFP4 = Scheme("mxfp4", E2M1, group_size=32)
SCHEMES = {scheme.name: scheme for scheme in (MXFP4,)}


def get_scheme(scheme: str | Scheme, scale_rule: str | None = None) -> Scheme:
    """The scheme of this name, in any letter case, optionally under another scale rule."""
    if not isinstance(scheme, Scheme):
        name = scheme.strip().lower() if isinstance(scheme, str) else scheme
        check_choice("scheme", name, SCHEMES)
        scheme = SCHEMES[name]
    if scale_rule is None:
        return scheme
    check_choice("scale rule", scale_rule, SCALE_RULES)
    return replace(scheme, scale_rule=scale_rule)
