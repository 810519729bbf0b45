"""Whether a model gives the same results after `swap`, and whether the kernels ran."""
