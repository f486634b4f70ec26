"""Pseudo-labels, re-ranking and retrieval scores. Import them from `cdkernels`."""
