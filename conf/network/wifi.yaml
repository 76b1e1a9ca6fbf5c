# Simulated: the round trip that the paper measured to MinIO over WiFi. It gives no bandwidth, so that one is assumed.
rtt_ms: 59.2
jitter_ms: 58.5
min_ms: 8.8
mbps: 200.0
