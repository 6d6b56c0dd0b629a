"""`workbench.KernelEnv`: from a file of device functions to a vector environment."""
