"""Spreadsheets as people save them, turned into numbers. Only the table task uses this."""
