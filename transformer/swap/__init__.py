"""Accelerate an existing model in place: `api` is the entry point, `plan` the rule interface."""
