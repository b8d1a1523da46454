"""ChatGLM2, ChatGLM3 and GLM-4-9B, which load onto transformers' GLM classes."""

from . import glm

FAMILY = glm.FAMILY
