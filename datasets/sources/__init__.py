"""One module per source, each yielding the same records."""
