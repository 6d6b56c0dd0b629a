"""Kernel sources, and how they are built and launched on the GPU and the CPU."""
