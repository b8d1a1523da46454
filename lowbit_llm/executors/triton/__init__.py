"""The executor for GPUs: a few Triton kernels for each op, replayed as graphs.

A token's bits do not depend on its batch, because every sum has one order. A kernel that adds
floats is compiled in one form for all token counts, and its sums never depend on them.
"""
