"""The part of the profiler that lives in the script's process. It measures, and judges nothing."""
