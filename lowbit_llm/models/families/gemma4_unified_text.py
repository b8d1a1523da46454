"""The text model of Gemma 4's size that has no vision tower."""

from dataclasses import replace

from . import gemma4_text

FAMILY = replace(
    gemma4_text.FAMILY,
    known_as="Gemma 4 12B",
    side_inputs=None,
    sees_whole_span=True,
    output_class="Gemma4UnifiedTextModelOutputWithPast",
)
