"""The timed loop, and the arithmetic that turns its observations into a speed."""
