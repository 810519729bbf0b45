"""The two reference architectures in naive PyTorch: the definition that the fused forms follow."""
