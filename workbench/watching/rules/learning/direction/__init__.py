"""Finds an update that moves the policy away from its better actions."""
