"""Checkpoints that load onto Llama's classes."""

from dataclasses import replace

from . import llama

FAMILY = replace(llama.FAMILY, known_as="IQuest-Coder")
