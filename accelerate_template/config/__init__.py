"""The settings: their schema, their files, and the command line."""
