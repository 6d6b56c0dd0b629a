"""Rules about the optimiser: the order of its loop, its rate, and the weights that it holds."""
