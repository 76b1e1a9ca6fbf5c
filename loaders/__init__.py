"""The adapter contract, and one module per library."""
