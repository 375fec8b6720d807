"""What the other scripts call."""
