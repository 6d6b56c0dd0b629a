"""Our sampler, and the deliberately broken ones."""
