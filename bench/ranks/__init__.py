"""Several ranks: how they share the samples, keep in step and find each other."""
