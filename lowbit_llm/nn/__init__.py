"""Layers over packed weights, and the KV cache."""
