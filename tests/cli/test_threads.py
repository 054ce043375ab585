"""The number of threads changes nothing but the time."""

import h5py
import numpy as np
import pytest


def stored(folder):
    """Every named tensor of both dumps, as bytes."""
    found = {}
    for side in ("eager", "static"):
        with h5py.File(folder / f"{side}.h5") as dump:

            def keep(name, item, side=side):
                if isinstance(item, h5py.Dataset) and item.is_virtual:
                    found[side, name] = np.asarray(item).tobytes()

            dump.visititems(keep)
    assert found
    return found


@pytest.mark.parametrize(
    "scenario, words, code",
    [
        ("lenet", ["--steps", 15], 0),
        ("lenet_reordered", ["--steps", 4, "--mode", "free"], 0),
        ("lenet", ["--steps", 15, "--fault", "is-test-ignored"], 1),
        ("lenet", ["--steps", 15, "--fault", "is-test-ignored", "--keep-going"], 1),
        ("transformer", ["--steps", 3], 0),
    ],
)
def test_verdict_and_dumps_are_the_same(qparity, scenarios, scenario, words, code):
    results = []
    for threads in (1, 2, 5):
        run = ["run", scenarios / f"{scenario}.toml", *words, "--threads", threads]
        results.append((qparity.json(*run, code=code), stored(qparity.folder / "runs" / scenario)))
    assert results[0] == results[1] == results[2]


def test_no_threads_is_refused(qparity, scenarios):
    done = qparity("run", scenarios / "lenet.toml", "--threads", 0, code=2)
    assert "--threads is 0; give a number from 1" in done.stderr
