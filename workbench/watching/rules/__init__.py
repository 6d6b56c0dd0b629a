"""One module for each kind of fault that leaves every value finite."""
