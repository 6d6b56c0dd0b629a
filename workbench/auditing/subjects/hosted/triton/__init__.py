"""Triton kernels without a GPU.

Triton's own front end turns a kernel into its intermediate representation, TTIR, as it would for
a card (`private.py`). `ir.py` reads that, and `programs.py` interprets it with NumPy, for many
programs at once. So types, constants and refusals are the compiler's. Triton's interpreter runs
the kernel's Python instead, one program at a time; the tests compare the two.
"""
