"""NVIDIA's driver: the card, its context, and the launchers that load and start kernels on it."""
