"""The Hypothesis strategies."""
