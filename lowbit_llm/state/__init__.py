"""What a sequence leaves behind in a model's layers: keys and values, and recurrent state."""
