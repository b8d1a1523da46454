"""Granite in which most layers may be Mamba 2."""

from dataclasses import replace

from . import granite

FAMILY = replace(granite.FAMILY, known_as="Granite 4.0, Granite 4.0 H")
