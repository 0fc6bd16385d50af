"""The Hypothesis strategies."""

from .. import moved as moved
