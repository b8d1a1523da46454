"""Turns, streams and prefix reuse. History is the truth; the cache only saves time."""
