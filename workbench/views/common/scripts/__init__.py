"""What Debug and Timing share: starting a script, and showing its run, output and source."""
