"""The back end for torch. It is imported only once the script has imported torch."""
