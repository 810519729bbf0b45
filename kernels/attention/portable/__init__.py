"""The attention kernels in plain Triton, for compute capability 8.0 and up."""
