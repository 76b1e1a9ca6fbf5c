# Simulated: the round trip that the paper measured to S3. It gives no bandwidth, so that one is assumed.
rtt_ms: 17.3
jitter_ms: 1.3
min_ms: 14.8
mbps: 1000.0
