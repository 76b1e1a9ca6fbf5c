"""Projecting measured loaders to many ranks."""
