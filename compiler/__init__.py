"""A compiler from a subset of Triton IR to C. Optional reading: streams do not depend on any of it.

`frontend` gets the IR from Triton, `parser` reads it, and `lowering` walks it, handing each operation
to `elementwise`, `shapes`, `memory`, `reductions`, `products` or `control`.
`checks` adds the tests of a checked build. The idea is in `values`.
"""
