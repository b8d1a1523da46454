"""A model as a list of coarse ops: their definitions, their torch twins, and the CPU's executor."""
