"""Sends itself Ctrl-C at seeded random moments of endless checks, and looks at what is left.

Usage: interrupted_runs.py KIND ROUNDS FOLDER
"""

import contextlib
import itertools
import json
import os
import random
import signal
import sys
import threading
import time
from pathlib import Path

import h5py
import torch
from models import batches, check, twins
from test_torch_restores import fingerprint

import qparity


def eager():
    return twins(), batches(), check, fingerprint


def faulty():
    models = twins()
    models[1].bn.eps = 0.1
    return models, batches(), lambda *args, **out: check(*args, keep_going=True, **out), fingerprint


def compiled():
    model = twins()[0]
    models = model, torch.compile(model, backend="aot_eager")
    return models, batches(), check, lambda models: fingerprint(model.state_dict(keep_vars=True))[1]


def deployed():
    from deployed_models import converted, images

    return converted(), images(), qparity.check, lambda models: fingerprint(models[0])


def paddle():
    import test_paddle as tests

    return tests.twins(), tests.batches(), tests.check, lambda both: [*map(tests.fingerprint, both)]


def settings():
    """What a check changes in the process while it runs."""
    return (
        torch.nn.Module._call_impl,
        torch.autograd.backward,
        torch.Tensor.numpy,
        torch.is_grad_enabled(),
        torch._C._len_torch_dispatch_stack(),
        repr(torch._C._dispatch_tls_local_exclude_set()),
        torch._C._is_torch_function_enabled(),
        signal.getsignal(signal.SIGINT),
        [each for each in threading.enumerate() if "tqdm" not in type(each).__module__],
    )


def contents(folder):
    return {each.name: each.read_bytes() for each in folder.iterdir()}


def interrupt(run, data, delay):
    """Gives how many batches were taken, and how long the interrupt took."""
    sent, taken = [], []

    def send():
        sent.append(time.monotonic())
        os.kill(os.getpid(), signal.SIGINT)

    def endless():
        timer.start()
        for batch in itertools.cycle(data):
            taken.append(batch)
            yield batch

    timer = threading.Timer(delay, send)
    with contextlib.suppress(KeyboardInterrupt):
        sys.exit(f"it went on to a verdict: {run(endless())}")
    timer.join()
    return len(taken), time.monotonic() - sent[0]


def outcome(folder, taken, earlier):
    if contents(folder) == earlier:
        assert taken <= 1
        return "kept"
    assert sorted(contents(folder)) == ["candidate.h5", "reference.h5", "verdict.json"]
    paths = folder / "reference.h5", folder / "candidate.h5"
    steps = qparity.open(paths[0]).steps
    assert steps in ([*range(taken - 1)], [*range(taken)]), (steps, taken)
    for path in paths if steps else ():
        with h5py.File(path) as file:
            assert file["@steps"][:].tolist() == steps
    said = json.loads((folder / "verdict.json").read_text())
    assert "interrupted" in " ".join([said["reason"] or "", *said["notes"]]), said
    assert qparity.diff(*paths).verdict == said["verdict"], qparity.diff(*paths)
    return said["verdict"]


def main(kind, rounds, folder):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    models, data, check, look = globals()[kind]()
    draw, outcomes, waits = random.Random(0), [], []
    before = look(models)
    expected = check(*models, data, out=folder).verdict
    start = time.monotonic()
    check(*models, data[:2], out=folder)
    span, process = time.monotonic() - start, settings()
    for _ in range(rounds):
        earlier = contents(folder)
        delay = 2 * span * draw.random() ** 2
        taken, wait = interrupt(lambda data: check(*models, data, out=folder), data, delay)
        assert settings() == process, (settings(), process)
        assert look(models) == before
        outcomes.append(outcome(folder, taken, earlier))
        waits.append(wait)
    assert check(*models, data, out=folder).verdict == expected
    print(json.dumps({"outcomes": outcomes, "longest_wait": max(waits)}))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
