"""GLM-4.1V's text model: GLM-4-0414 with three axes of positions."""

from dataclasses import replace

from . import glm4

FAMILY = replace(glm4.FAMILY, known_as="GLM-4.1V, GLM-4.6V-Flash", rotary_repeats="adjacent")
