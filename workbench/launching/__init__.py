"""Choosing a user's script, and running a command so that it outlives the server."""
