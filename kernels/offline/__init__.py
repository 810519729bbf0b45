"""Kernels without a GPU: interpreted on the CPU, or compiled for a card that is absent.

These modules use Triton's private API. They are imported on demand, never on the GPU path.
"""
