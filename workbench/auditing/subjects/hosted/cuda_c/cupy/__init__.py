"""The modules that host code gets when it imports CuPy without a GPU."""
