"""Whether the data was right. A speed counts only if it was."""
