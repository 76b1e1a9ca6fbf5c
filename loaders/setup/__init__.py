"""Finding and installing the optional libraries."""
