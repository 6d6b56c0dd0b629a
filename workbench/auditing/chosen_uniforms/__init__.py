"""Gives a sampler the random numbers that chance takes 10⁸ draws to find.

One number is replaced in a call, by a value that its generator can give. So whatever is found here
can happen in a real run. `search.py` chooses the numbers, `tasks.py` has the inputs and judges the
outputs, and each subject makes the calls through its `Trials`.
"""
