"""Many replies at once, from one pass over the weights per step."""
