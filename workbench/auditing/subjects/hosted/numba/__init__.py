"""Numba's CUDA kernels, compiled for the CPU by Numba itself, with a check before every access.

`launcher.py` takes over launches, and `host_api.py` the rest of `numba.cuda`. In `compiler.py`'s
pipeline, `stand_ins.py` swaps what a kernel names for its emulation, and `lowering.py` adds the
checks. The compiled code shares a `state.py` with `threads.py`, which runs the grid, and with
`races.py`. `faults.py` words what they found.
"""
