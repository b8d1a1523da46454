"""Granite with windows, sinks and a mixture of experts."""

from dataclasses import replace

from . import granite_swa

FAMILY = replace(granite_swa.FAMILY, known_as="Granite SWASH 3B-A600M")
