"""Device helpers that several families of kernels share."""
