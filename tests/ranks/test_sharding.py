import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from loaderbench.trial.opening import share


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 200), st.integers(1, 9), st.integers(1, 20), st.sampled_from(["strided", "contiguous", "rank0"]))
def test_every_sample_goes_to_one_rank(count, ranks, batch_size, sharding):
    ids = np.arange(count) * 3
    shares = [share(ids, sharding, rank, ranks, batch_size) for rank in range(ranks)]
    assert sorted(np.concatenate(shares)) == list(ids)
    if sharding == "contiguous":
        batches = [[list(own[at : at + batch_size]) for at in range(0, len(own), batch_size)] for own in shares]
        counts = list(map(len, batches))
        assert [batch for own in batches for batch in own] == [
            list(ids[at : at + batch_size]) for at in range(0, count, batch_size)
        ]
        assert counts == sorted(counts, reverse=True)
        assert counts[0] - counts[-1] <= 1
