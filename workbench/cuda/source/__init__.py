"""Reading somebody's CUDA file: preprocessing it, and finding its kernels."""
