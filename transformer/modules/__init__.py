"""Drop-in modules that call the fused kernels."""
