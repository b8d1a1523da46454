"""Measuring a model: whether it runs right, and what rounding cost it."""
