"""Qwen4's mixtures, which have the n-gram embeddings."""

from dataclasses import replace

from ..blocks.ngrams import look_up_ngrams
from . import qwen4_text

FAMILY = replace(qwen4_text.FAMILY, known_as="Qwen4-35B-A3B", side_inputs=look_up_ngrams)
