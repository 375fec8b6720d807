"""Keeps the scripts and tasks of earlier releases running. New code needs nothing from here."""
