"""dots.llm1."""

from ..layout import Layout
from ..metadata import Metadata
from ..settings import SIGMOID, grouped_experts


def dots1(get: Metadata) -> Layout:
    return Layout("dots1", grouped_experts(get, SIGMOID) | {"sliding_window": None})


ARCHITECTURES = {"dots1": dots1}
MODEL_TYPES = ("dots1",)
