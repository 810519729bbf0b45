"""Running cases: one trial, many of them in child processes, and a whole session."""
