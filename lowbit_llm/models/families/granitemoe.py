"""Granite with a mixture of experts."""

from dataclasses import replace

from . import granite

FAMILY = replace(granite.FAMILY, known_as="Granite 3 1B-A400M and 3B-A800M")
