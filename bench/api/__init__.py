"""The functions that run in a caller's own process. `loaderbench` exports them."""
