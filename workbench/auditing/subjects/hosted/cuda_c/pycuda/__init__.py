"""The modules that host code gets when it imports PyCUDA without a GPU."""
