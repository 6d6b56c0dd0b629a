"""The user's own CUDA kernel as a subject: its arguments, its launches and its faults."""
