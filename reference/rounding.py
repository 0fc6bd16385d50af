"""Values in float64, each with a bound on how far a correct low-precision result may lie from it.

The bound is a running error analysis: every rounding that an implementation could make adds half a unit in
the last place of the largest sum that it could be rounding. Where all terms are multiples of one power of
two and their absolute sum fits the significand, nothing can round, and the bound is zero. The exact tier's
inputs are chosen to land there.
"""

from dataclasses import dataclass

import numpy as np

from ..cases.noise import Floats
from ..models.family import SWIGLU_ALPHA, SWIGLU_LIMIT
from .formulas import silu

_FLOAT32_UNIT = 2.0**-24
# Half the gap between float16's subnormals, the widest of any dtype here.
_UNDERFLOW = 2.0**-25
# The steepest slope of x * sigmoid(a * x), for any a.
_SILU_SLOPE = 1.1
# Beyond this, exp(-x) is below float32's smallest number, so SiLU is ReLU.
_SILU_SATURATES = 128.0


def grain_of(values: Floats) -> float:
    """The largest power of two that divides every value."""
    fractions, exponents = np.frexp(values[values != 0])
    if not fractions.size:
        return 2.0**64
    integers = (fractions * 2.0**53).astype(np.int64)
    return float(np.ldexp((integers & -integers).astype(np.float64), exponents - 53).min())


@dataclass(frozen=True)
class Bounded:
    value: Floats
    error: Floats
    # The sum of the absolute terms: no partial sum is larger, in any order.
    magnitude: Floats
    grain: float

    @classmethod
    def given(cls, value: Floats) -> "Bounded":
        return cls(value, np.zeros_like(value), np.abs(value), grain_of(value))

    def settled(self) -> "Bounded":
        """Once a sum is complete, its terms no longer matter."""
        return Bounded(self.value, self.error, np.abs(self.value), grain_of(self.value))

    def __add__(self, other: "Bounded") -> "Bounded":
        grain = min(self.grain, other.grain)
        return Bounded(
            self.value + other.value, self.error + other.error, self.magnitude + other.magnitude, grain
        )

    def scaled(self, factor: Floats) -> "Bounded":
        size = np.abs(factor)
        return Bounded(
            self.value * factor, self.error * size, self.magnitude * size, self.grain * grain_of(factor)
        )

    def through(self, matrix: Floats) -> "Bounded":
        """Each row times the transposed matrix, with nothing rounded yet."""
        size = np.abs(matrix).T
        return Bounded(
            self.value @ matrix.T, self.error @ size, self.magnitude @ size, self.grain * grain_of(matrix)
        )

    def rounded(self, bits: int, times: int, additions: int = 0) -> "Bounded":
        """The value after `times` roundings to `bits`, and `additions` in a float32 accumulator."""
        relative = (1 + 2.0**-bits) ** times * (1 + _FLOAT32_UNIT) ** additions - 1
        loss = relative * (self.magnitude + self.error) + times * _UNDERFLOW
        representable = (self.magnitude <= self.grain * 2.0**bits) & (self.grain >= 2 * _UNDERFLOW)
        exact = (self.error == 0) & (representable | (self.magnitude == 0))
        return Bounded(self.value, np.where(exact, 0.0, self.error + loss), self.magnitude, self.grain)


def _product(left: Bounded, right: Bounded, bits: int) -> Bounded:
    value = left.value * right.value
    error = left.error * (np.abs(right.value) + right.error) + np.abs(left.value) * right.error
    return Bounded(value, error, np.abs(value), grain_of(value)).rounded(bits, 1)


def _silu(gate: Bounded, bits: int, alpha: float = 1.0) -> Bounded:
    saturated = (gate.error == 0) & ((np.abs(gate.value) >= _SILU_SATURATES) | (gate.value == 0))
    value = silu(gate.value, alpha)
    # One rounding of the sigmoid's argument, and one each for exp, the sum and the quotient.
    unit = 2.0**-bits
    error = _SILU_SLOPE * (gate.error + unit * np.abs(gate.value)) + 4 * unit * np.abs(value) + _UNDERFLOW
    return Bounded(value, np.where(saturated, 0.0, error), np.abs(value), 0.0)


def _clipped(x: Bounded, low: float, high: float) -> Bounded:
    return Bounded(np.clip(x.value, low, high), x.error, x.magnitude, x.grain).settled()


def activate(kind: str, parts: list[Bounded], bits: int) -> Bounded:
    if kind == "relu2":
        positive = _clipped(parts[0], 0, np.inf)
        return _product(positive, positive, bits)
    gate, up = parts
    if kind == "silu":
        return _product(_silu(gate, bits), up, bits)
    shifted = _clipped(up, -SWIGLU_LIMIT, SWIGLU_LIMIT) + Bounded.given(np.ones_like(up.value))
    return _product(
        _silu(_clipped(gate, -np.inf, SWIGLU_LIMIT), bits, SWIGLU_ALPHA), shifted.rounded(bits, 1), bits
    )
