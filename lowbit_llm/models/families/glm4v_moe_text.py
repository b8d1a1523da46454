"""GLM-4.5V's text model: GLM-4.5 with three axes of positions."""

from dataclasses import replace

from . import glm4_moe

FAMILY = replace(glm4_moe.FAMILY, known_as="GLM-4.5V, GLM-4.6V")
