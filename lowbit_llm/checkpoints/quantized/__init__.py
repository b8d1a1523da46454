"""The layouts in which other libraries store a quantized layer in safetensors.

A reader takes a layer's tensors by their last names and returns its weight. Which reader applies
shows in those tensors, since a checkpoint may mix several.
"""
