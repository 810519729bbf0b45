"""Training the two reference models: losses, steps, data, checkpoints and whole runs."""
