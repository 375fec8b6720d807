"""What only the scripts of release 0.1 need. ../__init__.py makes it importable from where they had it."""
