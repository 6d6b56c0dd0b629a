"""Samplers of tokens, whose target a temperature, top-k, top-p and min-p define."""
