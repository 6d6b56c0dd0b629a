"""The command line. Each command is one module, which parses options, runs a job and prints."""
