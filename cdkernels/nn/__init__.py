"""Modules and losses. They hold state and call ops; import them from `cdkernels`."""
