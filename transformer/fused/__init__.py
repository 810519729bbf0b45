"""The two reference models on the fused kernels.

`encoder_decoder` and `gpt` hold the wiring, as functions of the naive modules. `swap`, the training
steps and generation all run that wiring; they differ in how attention finds its keys.
"""
