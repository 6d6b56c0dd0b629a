"""What one pass over an array shows: its values, and whether its bytes are read rightly."""
