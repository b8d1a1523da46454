"""ChatGLM's checkpoints, which load onto transformers' GLM classes."""

from dataclasses import replace

from . import glm

FAMILY = replace(glm.FAMILY, known_as="ChatGLM2, ChatGLM3")
