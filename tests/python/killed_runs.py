"""Kills recorded loops at random moments, and reads the dumps. Usage: killed_runs.py DIR KILLS"""

import os
import random
import signal
import sys
import time
from pathlib import Path

import torch

import qparity

STEPS = 20


def record(path, pipe):
    """The weights count the steps. Writes a byte at the start, and one after each step."""
    model = torch.nn.Linear(128, 128)
    with qparity.Recorder(path, model) as recorder:
        os.write(pipe, b".")
        for step in range(STEPS):
            with recorder.step():
                model.weight.data.fill_(step)
                model(torch.ones(128)).sum().backward()
            os.write(pipe, b".")


def run(path, seconds):
    """Gives the number of steps that ended before the kill, and the time that the loop had."""
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        try:
            record(path, writing)
        finally:
            os._exit(0)
    os.close(writing)
    with os.fdopen(reading, "rb") as pipe:
        assert pipe.read(1)
        start = time.monotonic()
        if seconds is not None:
            time.sleep(seconds)
            os.kill(child, signal.SIGKILL)
        ended = len(pipe.read())
    os.waitpid(child, 0)
    return ended, time.monotonic() - start


path, kills = Path(sys.argv[1], "killed.h5"), int(sys.argv[2])
torch.set_num_threads(1)
record(path, os.open(os.devnull, os.O_WRONLY))  # Imports all that a child would.
ended, whole = run(path, None)
assert ended == STEPS
cut_short = 0
for kill in range(kills):
    earlier = path.read_bytes()
    ended, _ = run(path, whole * (kill + random.Random(kill).random()) / kills)
    cut_short += ended < STEPS
    if ended == 0 and path.read_bytes() == earlier:
        continue
    with qparity.open(path) as dump:
        assert dump.steps
        assert len(dump.steps) in (ended, ended + 1)
        for step in dump.steps:
            assert (dict(dump.step(step))["(model)/weight@after"] == step).all()
assert cut_short
print(f"{kills} kills, {cut_short} of them before the last step: no step lost")
