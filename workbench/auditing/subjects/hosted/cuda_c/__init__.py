"""CUDA C++ that host code builds and launches through PyCUDA or CuPy, on our emulator.

`pycuda` and `cupy` have the modules that stand in for those libraries. They share the rest:
`building.py` compiles a source, `card.py` has the processes that run it, `loans.py` lends them the
host's arrays, and `library.py` launches and watches.
"""
