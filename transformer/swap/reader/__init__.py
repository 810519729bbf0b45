"""Read what a function computes, on every path, and what that depends on.

Sample inputs cannot show that two functions are equal. So the code runs in a closed world, in which
its arguments, `self`, globals and builtins are stand-ins: it changes nothing, and nothing in the
process is patched. Whatever the world does not know stops the reading.

| File | Job |
|---|---|
| `algebra` | values as polynomials, in which spellings that are equal over the reals are equal |
| `operations`, `layout` | what PyTorch's functions mean in that algebra |
| `symbols` | stand-ins for tensors and their sizes; a branch on one is taken both ways |
| `objects` | stand-ins for modules, functions and everything else, which record the guard |
| `bytecode` | which instructions may run, and what code names without running it |
| `switches` | for the report: whether a module's settings avoid a call |
| `reading` | compares code with a formula |
"""
