"""Kernels that the user's own Python launches (Numba, Triton, PyCUDA, CuPy), without a GPU.

The user's Python is the *host code*. `host.py` stands in for the GPU while it runs, with a
`Library` for each way of writing kernels. `subject.py` hands the result to the audit.
"""
