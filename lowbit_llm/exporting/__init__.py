"""Writing a model for programs that cannot read packed weights."""
