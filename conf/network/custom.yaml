rtt_ms: 20.0  # the mean round trip
jitter_ms: 0.0  # its standard deviation
min_ms: 0.0  # its minimum
mbps: null  # megabits a second, shared by all connections; null is no cap
