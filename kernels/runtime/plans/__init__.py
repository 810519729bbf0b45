"""Launch plans: a call's checks, allocations and launches are decided once, and then replayed.

`cache.planned` is the way in. docs/dispatch.md shows a plan.
"""
