"""FlexOlmo: OLMo 2 with a mixture of experts."""

from dataclasses import replace

from . import olmo2

FAMILY = replace(olmo2.FAMILY, known_as="FlexOlmo")
