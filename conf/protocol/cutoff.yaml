batches: 10
