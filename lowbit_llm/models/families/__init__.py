"""Each module is named by a `model_type` and defines FAMILY."""
