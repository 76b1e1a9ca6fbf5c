"""Many trials: planning, running and resuming them."""
