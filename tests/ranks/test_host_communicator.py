import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial

RANKS, STEPS = 3, 600


def flags(rank, step):
    return (step + rank) % 5 > 0, (step + rank) % 7 == 0


def synchronise(folder, rank):
    import torch

    from loaderbench.ranks.process_group import HostCommunicator

    comm = HostCommunicator(folder, rank, RANKS, torch.device("cpu"))
    return [comm.sync_step(*flags(rank, step)) for step in range(STEPS)]


def test_every_rank_hears_of_the_same_step(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with ProcessPoolExecutor(RANKS, multiprocessing.get_context("fork")) as pool:
        heard = list(pool.map(partial(synchronise, tmp_path), range(RANKS)))
    said = [zip(*(flags(rank, step) for rank in range(RANKS)), strict=True) for step in range(STEPS)]
    assert heard == [[(all(has_batch), any(wants_more)) for has_batch, wants_more in said]] * RANKS
