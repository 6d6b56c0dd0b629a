"""What every feature builds on: checks, findings, settings, jobs, errors and files."""
