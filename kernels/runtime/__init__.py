"""What every op needs on the host: where it runs, how it is checked, launched and registered."""
