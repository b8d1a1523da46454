"""Turns float weights into packed ones: which, in what format, and with what statistics."""
