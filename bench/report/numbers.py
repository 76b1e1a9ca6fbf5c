"""Import these from `loaderbench.formatting`."""

from loaderbench.formatting import amount, listed, times

__all__ = ["amount", "listed", "times"]
