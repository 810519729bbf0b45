"""Attention for Hopper in Gluon. Only `selection` may be imported where Gluon is not needed."""
