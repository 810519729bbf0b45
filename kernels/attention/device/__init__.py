"""Device helpers that the portable and the Hopper attention kernels share."""
