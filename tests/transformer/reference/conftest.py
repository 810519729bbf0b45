from tests.transformer.reference.replay import graph_device

__all__ = ["graph_device"]
