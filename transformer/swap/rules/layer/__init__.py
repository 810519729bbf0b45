"""Fusions across the children of a layer whose `forward` is too free to be one formula.

`source` finds the code, `patterns` rewrites a few of its statements, and `steps` is what they then
call. Each step checks the modules and tensors on every call, and otherwise does what was written.
"""
