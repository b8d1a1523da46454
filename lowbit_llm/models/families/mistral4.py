"""Mistral 4: DeepSeek-V3 with softmax routing, and Ministral 3's scale of the queries."""

from dataclasses import replace

from . import deepseek_v3, ministral3

FAMILY = replace(deepseek_v3.FAMILY, known_as="Mistral Small 4", query_scale=ministral3.query_scale)
