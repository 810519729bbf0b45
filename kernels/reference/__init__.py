"""Every op in naive PyTorch: the specification, the baseline and the CPU path."""
