"""Bindings to the native library. Every shape is checked here before a pointer reaches C++."""
