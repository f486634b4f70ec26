"""Internal. One folder per op: its autograd rule, reference, Triton kernels and test samples."""
