"""What the rules on target networks know about a frozen network: its weights, and its use."""
