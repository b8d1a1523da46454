"""SmolLM3: some layers have no rotary embedding."""

from ..family import Family, window_of_layer

FAMILY = Family(uses_rotary=lambda attention: bool(attention.use_rope), window=window_of_layer)
