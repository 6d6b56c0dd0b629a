"""One module per environment, each the wrapper of a kernel."""
