"""Lives inside the user's training process. docs/watch.md describes what it does there."""
