"""The one chooser of the sampler that the Sampler, Randomness and Timing views work on."""
