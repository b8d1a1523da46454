"""Hunyuan with a mixture of experts and a shared one."""

from dataclasses import replace

from . import hunyuan_v1_dense

FAMILY = replace(hunyuan_v1_dense.FAMILY, known_as="Hunyuan-A13B")
