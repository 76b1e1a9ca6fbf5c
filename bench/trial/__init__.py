"""One trial, in a process tree of its own."""
