"""On the path of the top package."""
