"""Our own environments, and the one adapter for other people's."""
