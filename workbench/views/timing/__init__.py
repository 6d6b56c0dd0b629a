"""The Timing tab: races of samplers and environments, and profiles of scripts."""
