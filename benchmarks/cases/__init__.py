"""What is measured: one family of cases per speed target."""
