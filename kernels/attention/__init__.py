"""Fused attention. Kernels own loads, dots and layouts; the helper modules own meaning."""
