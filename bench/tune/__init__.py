"""Searching for the loader and the settings that are fastest here."""
