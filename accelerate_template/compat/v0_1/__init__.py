"""What only the scripts of release 0.1 need."""
