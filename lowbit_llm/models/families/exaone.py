"""Checkpoints that load onto Llama's classes."""

from dataclasses import replace

from . import llama

FAMILY = replace(llama.FAMILY, known_as="EXAONE 3, EXAONE 3.5, EXAONE Deep")
