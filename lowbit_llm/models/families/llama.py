"""Llama 1 to 3, and the models that share its architecture, such as SmolLM2."""

from ..family import Family

FAMILY = Family()
