"""The functions that programs run on ranks. Each fails on `ranks`, for one input in `odds`."""

import os

#: The model sets this while it plays a rank.
played_rank = None


class Planned(Exception):
    pass


def rank():
    return int(os.environ["RANK"]) if played_rank is None else played_rank


def _gamble(tensor, ranks, odds):
    if rank() in ranks:
        numbers = [x for x in tensor.reshape(-1).tolist() if abs(x) < 2**62]
        if sum(map(int, numbers)) % odds == 0:
            raise Planned


def risky(tensor, ranks, odds):
    _gamble(tensor, ranks, odds)
    return tensor + rank()


def risky_pair(first, second, ranks, odds):
    _gamble(first, ranks, odds)
    return second.clone(), first * 2


def risky_write(tensor, other, ranks, odds):
    tensor.add_(rank() + 1)
    _gamble(other, ranks, odds)


def risky_update(tensor, ranks, odds):
    _gamble(tensor.add_(3), ranks, odds)
    return tensor


def risky_view(tensor, ranks, odds):
    _gamble(tensor, ranks, odds)
    return tensor.unsqueeze(0)
