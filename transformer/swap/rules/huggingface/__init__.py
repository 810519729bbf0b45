"""Hugging Face Transformers. Nothing here imports it until a model of its own is met."""
