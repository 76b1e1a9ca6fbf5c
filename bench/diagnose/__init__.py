"""Naming the bottleneck, from a ladder of measurements."""
