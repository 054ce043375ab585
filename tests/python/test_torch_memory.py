"""What is held in a wider type follows the largest layer, and not the model."""

import weakref

import numpy as np
import pytest
from models import HomeMade, QLinear, batches, check, found, reorder_sums, twins
from torch import nn

from qparity import _thinning
from qparity._calls import replay
from qparity._native import Entry, Phase
from qparity._row import Row

WIDTH, DEPTH = 128, 24
DATA = batches(1, (2, WIDTH))


class Census:
    """The most numbers that were alive at once, of the arrays that it has seen."""

    def __init__(self):
        self._alive = weakref.WeakValueDictionary()
        self.most = 0

    def see(self, arrays):
        self._alive.update({id(each): each for each in arrays})
        self.most = max(self.most, sum(each.size for each in self._alive.values()))
        return arrays


def deep_twins():
    reference, candidate = twins(
        lambda: nn.Sequential(*(QLinear(HomeMade, WIDTH, WIDTH) for _ in range(DEPTH)))
    )
    reorder_sums(candidate[0])
    reorder_sums(candidate[-1])
    return reference, candidate


@pytest.mark.parametrize("factor", [None, pytest.param(0.999, marks=pytest.mark.slow)])
def test_a_replay_keeps_no_weight_for_its_backward_pass(factor, monkeypatch):
    models, results, peaks, plain = deep_twins(), [], [], replay.in_float64
    if factor:
        models[1][0].weight.register_hook(lambda gradient: gradient * factor)
    for most_kept in (1 << 40, 0):
        see = (census := Census()).see
        monkeypatch.setattr(replay, "_MOST_KEPT", most_kept)
        monkeypatch.setattr(replay, "in_float64", lambda *args, see=see: see(plain(*args)))
        results.append(check(*models, DATA))
        peaks.append(census.most / WIDTH**2)
    assert peaks[1] < DEPTH <= peaks[0], peaks
    assert results[0].to_dict() == results[1].to_dict()
    if factor:
        assert found(results[1]) == (0, "0", "gradient-scaled")
    else:
        results[1].assert_agree()


def test_a_step_is_thinned_as_its_tensors_come():
    census, sizes = Census(), np.random.default_rng(0).permutation(np.arange(1000, 1100)).tolist()

    def rows():
        for size in sizes:
            values = census.see((np.ones(size, "f4"), np.zeros(size, "f4")))
            yield Row(Entry(f"{size}/output", str(size), Phase.FORWARD), values)

    budget = 4 * (1099 + 1000 + 1001 + 1002)
    for tensors in _thinning.thinned(rows(), [[], []], False, budget, ["1099"], True):
        whole = {1099, 1000, 1001, 1002}
        keys = [f"{size}/output" + "@stats" * (size not in whole) for size in sizes]
        assert [key for key, _, _ in tensors] == keys
    assert census.most < 2 * sum(sizes) / 10
