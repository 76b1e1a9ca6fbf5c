"""What consumes the batches."""
