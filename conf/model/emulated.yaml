step_ms: 100.0
stragglers: 0.0  # the share of the ranks, the last ones, that are slow
slowdown: 2.0  # by this factor
