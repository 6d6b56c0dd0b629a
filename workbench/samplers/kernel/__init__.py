"""The user's own CUDA kernel as a sampler: its arguments, its launches and its faults."""
