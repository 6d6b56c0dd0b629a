"""Is a dataset sound, and what does it say of a policy that did not make it?"""
