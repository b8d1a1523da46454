"""A module for each API. Each has a `router`."""
