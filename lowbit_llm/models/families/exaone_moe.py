"""K-EXAONE: EXAONE 4's attention, Llama's norms, and biased sigmoid routing."""

from ..family import Family
from . import exaone4

FAMILY = Family("K-EXAONE", exaone4.layer)
