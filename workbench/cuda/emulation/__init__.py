"""Runs plain CUDA on the CPU, in a process of its own, with every memory access checked."""
