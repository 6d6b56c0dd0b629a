"""Numba's CUDA kernels, compiled for the CPU by Numba itself, with a check before every access.

`launcher.py` takes over launches, and `host_api.py` the rest of `numba.cuda`. `compiler.py` swaps
what a kernel names for the `stand_ins.py`, and `lowering.py` adds the checks. The compiled code
shares a `state.py` with `threads.py`, which runs the grid, and `races.py`. `faults.py` words what
they found.
"""
