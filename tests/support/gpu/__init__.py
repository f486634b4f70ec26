"""Stand-ins that compile and run the GPU kernels on a machine without a GPU."""
