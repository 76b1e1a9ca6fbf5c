step_ms: 100.0
overlap: true  # the step runs while the next batch is fetched, as a GPU's does; false blocks the host, as a CPU's does
stragglers: 0.0  # the share of the ranks, the last ones, that are slow
slowdown: 2.0  # by this factor
