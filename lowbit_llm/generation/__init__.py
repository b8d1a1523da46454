"""The decoding loop, for `generate` and for chat."""
