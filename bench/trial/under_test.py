"""Moved to `opening`."""

from loaderbench.trial.opening import LibraryUnderTest, LoaderUnderTest, loader_under_test

Library = LibraryUnderTest
__all__ = ["Library", "LoaderUnderTest", "loader_under_test"]
