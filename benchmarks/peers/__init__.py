"""What fusedformer is measured against, each peer with its best settings."""
