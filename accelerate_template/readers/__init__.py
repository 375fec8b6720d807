"""Reads users' files as they save them: tables, records, text, pictures, and datasets from the Hub."""
