"""Granite with a shared MLP beside the experts."""

from dataclasses import replace

from . import granite

FAMILY = replace(granite.FAMILY, known_as="Granite with shared experts")
