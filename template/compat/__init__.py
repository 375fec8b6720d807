"""What only the scripts of release 0.1 need. old_places.py makes it importable from where they had it."""
