step_ms: 100.0
