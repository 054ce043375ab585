"""qparity.checkup on PyTorch: its interface, and the checks that follow state."""

import collections
import contextlib
import copy
import csv
import dataclasses
import datetime
import functools
import gzip
import itertools
import json
import logging
import os
import pickle
import queue
import random
import sqlite3
import subprocess
import sys
import threading
import time
import types
import zipfile
from concurrent.futures import ThreadPoolExecutor
from time import time as now

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from checkup_models import Net, Sound, checkup, found, momentum, result, rows
from torch import nn
from torch.distributed._composable import checkpoint as composable
from torch.utils.checkpoint import checkpoint

import qparity
from qparity._checkup.files import open_files, without_writes


def having(start, observe=None, scale=None):
    """A Net whose quantizer has more state, which `start` gives it."""

    class Stateful(Sound):
        def __init__(self):
            super().__init__()
            start(self)

        def observe(self, x):
            super().observe(x)
            if self.training and observe:
                observe(self, x.detach())

        def scale(self):
            return super().scale() * (scale(self) if scale else 1)

    return lambda: Net(Stateful)


def setting(**values):
    return lambda self: vars(self).update(copy.deepcopy(values))


def count(self, _):
    self.n += 1


def unsaved(value):
    return lambda self: self.register_buffer("n", value(), persistent=False)


# The interface


def test_a_sound_model_passes_the_four_usual_checks():
    report = checkup(Net)
    assert list(report.results) == ["repeat", "resume", "eval", "quantizers"]
    assert report and report.verdict == "agree"
    assert all(
        isinstance(each, qparity.Result) and each.compared for each in report.results.values()
    )
    report.assert_agree()
    assert json.loads(json.dumps(report.to_dict()))["results"]["eval"]["verdict"] == "agree"
    assert [line.split()[:2] for line in str(report).splitlines()[2:]] == [
        [name, "AGREE"] for name in report.results
    ]


def test_one_finding_fails_the_report_and_is_printed_after_the_rows(tmp_path, command):
    make = having(setting(n=1), count, lambda self: self.n)
    report = checkup(make, "eval", "resume", "quantizers", out=tmp_path)
    assert not report and report.verdict == "diverge" and report.results["eval"]
    with pytest.raises(AssertionError, match=r"(?s)resume +DIVERGE.*trained on 3 +resumed 1"):
        report.assert_agree()
    for name, each in report.results.items():
        assert json.loads((tmp_path / name / "verdict.json").read_text()) == each.to_dict()
    dumps = [tmp_path / "resume" / f"{side}.h5" for side in ("reference", "candidate")]
    assert command("diff", *dumps)["first"]["tensor"] == "mid/output"
    assert not np.array_equal(*(qparity.open(each).step(2)["mid/output"] for each in dumps))


ONE = Net()


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (Net, {"checks": ["resumed"]}, "no check 'resumed'"),
        (Net, {"checks": []}, "checks is empty"),
        (Net, {"checks": "eval"}, "pass a list"),
        (ONE, {}, "pass a function"),
        (lambda: ONE, {}, "same object"),
        (lambda: nn.Sequential(ONE), {}, "share 0.fc1.weight"),
        (lambda: None, {}, "gave a NoneType"),
        (lambda: torch.compile(nn.Linear(16, 4), backend="eager"), {}, "compiled model"),
        (Net, {"loss": None}, "needs a loss"),
        (Net, {"loss": (F.cross_entropy,) * 2}, "one function"),
        (Net, {"loss": lambda output, target: 1.0}, "must be a tensor"),
        (lambda: nn.Linear(3, 4), {}, "cannot be multiplied"),
    ],
)
def test_a_plain_mistake_is_an_error(make, options, message):
    before = copy.deepcopy(ONE.state_dict())
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        checkup(make, **options)
    torch.testing.assert_close(ONE.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    "options",
    [
        {"batches": []},
        {"batches": [(x * torch.nan, target) for x, target in rows(2)]},
        {"before_step": lambda model, step: model.eval()},
    ],
)
def test_steps_that_test_nothing_never_agree(options):
    report = checkup(Net, **options)
    assert not any(report.results.values()) and report.results["resume"].reason


def test_a_check_that_fails_leaves_the_others():
    class Refusing(Net):
        def forward(self, x):
            assert self.training, "only for training"
            return super().forward(x)

    report = checkup(Refusing, "eval", "quantizers")
    assert report.verdict == "inconclusive" and report.results["quantizers"]
    assert "only for training" in report.results["eval"].reason


def test_generators_batches_and_shared_state_end_as_they_began():
    class Greedy(Net):
        calls = 0

        def forward(self, x):
            Greedy.calls += 1
            return super().forward(x.mul_(1 + random.random() + np.random.rand()))

    x, target = torch.randn(32, 16), torch.randint(4, (32,))
    loader = torch.utils.data.DataLoader(list(zip(x, target, strict=True)), 8, shuffle=True)
    for batches in (loader, iter(given := rows()), given):
        before = torch.get_rng_state(), random.getstate(), np.random.get_state()[1:3]
        qparity.checkup(Greedy, batches, loss=F.cross_entropy, checks=["repeat"]).assert_agree()
        assert torch.equal(torch.get_rng_state(), before[0]) and random.getstate() == before[1]
        np.testing.assert_equal(np.random.get_state()[1:3], before[2])
    torch.testing.assert_close(given, rows(), rtol=0, atol=0)
    assert Greedy.calls == 0


def test_what_the_users_functions_hold_ends_as_it_began():
    teacher = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    generator, numpys = torch.Generator().manual_seed(0), np.random.default_rng(0)
    before = copy.deepcopy([teacher.state_dict(), generator.get_state()])

    def make():
        nn.init.normal_((model := Net()).fc1.weight, generator=generator)
        return model

    def loss(output, target):
        noise = torch.rand((), generator=generator) + numpys.random()
        return F.cross_entropy(teacher(output) * noise, target)

    checkup(make, "repeat", "resume", "eval", loss=loss, batches=rows(2)).assert_agree()
    assert teacher[0].weight.grad is None
    torch.testing.assert_close([teacher.state_dict(), generator.get_state()], before)
    assert numpys.random() == np.random.default_rng(0).random()


def replace(path):
    path.with_suffix(".new").write_text("new")
    os.replace(path.with_suffix(".new"), path)


def read_back(path):
    path.write_text("new")
    assert path.read_text() == "new"


WRITERS = {
    "text": (lambda path: path.write_text("new"), "agree"),
    "torch": (lambda path: torch.save(torch.ones(1), path), "agree"),
    "safetensors": (lambda path: safetensors.torch.save_file({"a": torch.ones(1)}, path), "agree"),
    "replace": (replace, "agree"),
    "delete": (lambda path: path.unlink(), "agree"),
    "descriptor": (lambda path: os.close(os.open(path, os.O_WRONLY | os.O_TRUNC)), "inconclusive"),
    "process": (lambda path: subprocess.run(["rm", path], check=True), "inconclusive"),
    "read back": (read_back, "inconclusive"),
}


@pytest.mark.parametrize(("write", "verdict"), WRITERS.values(), ids=WRITERS)
def test_a_model_with_moved_counters_leaves_the_users_files_alone(write, verdict, tmp_path):
    (path := tmp_path / "last.pt").write_text("old")

    def save(self, x):
        count(self, x)
        if self.n % 1000 == 0:
            write(path)

    assert result(having(setting(n=0), save), "resume", batches=rows(1)).verdict == verdict
    lossy = having(setting(n=0), save, lambda self: 1 + (self.n == 1000))
    expected = "diverge" if verdict == "agree" else verdict
    assert result(lossy, "resume", batches=rows(1)).verdict == expected
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"
    path.write_text("ours again")
    assert path.read_text() == "ours again"


def opened(use, mode="a", way=open):
    def prepare(path, stack):
        return use(stack.enter_context(way(path, mode)))

    return prepare


def with_a_logger(path, stack):
    (log := logging.Logger("mine")).addHandler(handler := logging.FileHandler(path))
    stack.callback(handler.close)
    return lambda: log.error("new")


def with_a_descriptor(path, stack):
    stack.callback(os.close, descriptor := os.open(path, os.O_WRONLY))
    return lambda: os.write(descriptor, b"new")


def with_a_saver(kind, waits=False):
    def prepare(path, stack):
        jobs, done = kind(), queue.Queue()

        def work():
            while jobs.get():
                path.write_text("new")
                done.put(True)

        (thread := threading.Thread(target=work)).start()
        stack.callback(thread.join)
        stack.callback(jobs.put, False)
        return lambda: (jobs.put(True), waits and done.get())

    return prepare


def with_a_pool(path, stack):
    (pool := stack.enter_context(ThreadPoolExecutor(1))).submit(int).result()
    return lambda: pool.submit(path.write_text, "new").result()


def with_a_database(path, stack):
    stack.callback((base := sqlite3.connect(path, isolation_level=None)).close)
    return lambda: base.execute("create table if not exists new (n)")


ALREADY_OPEN = {
    "print": (opened(lambda file: lambda: print("new", file=file, flush=True)), "agree"),
    "csv": (opened(lambda file: functools.partial(csv.writer(file).writerow, "new")), "agree"),
    "bytes": (opened(lambda file: lambda: file.write(b"new"), "ab"), "agree"),
    "array": (opened(lambda file: lambda: np.ones(3).tofile(file), "ab"), "agree"),
    "close": (opened(lambda file: lambda: (file.write("new"), file.close())), "agree"),
    "logger": (with_a_logger, "agree"),
    "descriptor": (with_a_descriptor, "agree"),
    "queue": (with_a_saver(queue.Queue), "agree"),
    "pool": (with_a_pool, "agree"),
    "answer": (with_a_saver(queue.Queue, waits=True), "inconclusive"),
    "simple queue": (with_a_saver(queue.SimpleQueue), "inconclusive"),
    "database": (with_a_database, "inconclusive"),
}


def every_thousandth(write, scale=None):
    def save(self, x):
        count(self, x)
        if self.n % 1000 == 0:
            write()

    return having(setting(n=0), save, scale)


@pytest.mark.parametrize(("prepare", "verdict"), ALREADY_OPEN.values(), ids=ALREADY_OPEN)
def test_nor_does_it_write_through_what_is_already_open(prepare, verdict, tmp_path):
    (path := tmp_path / "log").touch()
    with contextlib.ExitStack() as stack:
        write = prepare(path, stack)
        assert result(every_thousandth(write), "resume", batches=rows(1)).verdict == verdict
        lossy = every_thousandth(write, lambda self: 1 + (self.n == 1000))
        expected = "diverge" if verdict == "agree" else verdict
        assert result(lossy, "resume", batches=rows(1)).verdict == expected
        result(Net, "resume", batches=rows(1)).assert_agree()
    assert not path.read_bytes()


def test_nor_into_an_open_archive(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        make = every_thousandth(lambda: archive.writestr("new", "new"))
        assert "ZipFile" in result(make, "resume", batches=rows(1)).reason
        assert not archive.namelist()


@pytest.mark.parametrize("way", [open, gzip.open])
def test_an_open_file_keeps_what_comes_before_and_after_and_from_other_threads(way, tmp_path):
    with way(tmp_path / "log", "wt") as file, ThreadPoolExecutor(1) as pool:
        file.write("a")
        may_write = threading.Lock()
        may_write.acquire()
        other = pool.submit(lambda: may_write.acquire() and file.write("b"))
        with without_writes(open_files()):
            print("new", file=file, flush=True)
            file.truncate(0)
            may_write.release()
            other.result()
        file.write("c")
    with way(tmp_path / "log", "rt") as file:
        assert file.read() == "abc"


def test_a_known_loss_can_be_accepted_and_hides_no_other():
    def both(self, _):
        self.n, self.m = self.n + 1, self.m + 1

    make = having(setting(n=1, m=1), both, lambda self: self.n + 2 * self.m)
    assert found(make, "resume", accept={"mid/n": "meant"}) == ("mid/m", "not-in-checkpoint")
    assert result(make, "resume", accept={"mid[not-in-checkpoint]": "meant"})
    assert not result(make, "resume", accept={"mid[not-repeatable]": "meant"})


# repeat

CALLS = 0
SHARED = {"peak": 1.0}


def count_in_a_global(self, _):
    global CALLS
    CALLS += 1


def count_in_the_class(self, _):
    type(self).seen = getattr(type(self), "seen", 0) + 1


def with_a_closure():
    calls = 0

    def observe(self, _):
        nonlocal calls
        calls += 1

    return having(setting(), observe, lambda self: 1 + calls / 100)


def own_generator(make):
    return having(lambda self: setattr(self, "rng", make()), None, lambda s: 1 + s.rng.random())


def seeded_by(seed):
    return own_generator(lambda: random.Random(int(seed()))), "mid/rng"


def imported_late():
    from datetime import datetime

    return datetime.now().timestamp() // 3600


UNREPEATABLE = {
    "datetime in a function": seeded_by(imported_late),
    "strftime": seeded_by(lambda: time.strftime("%Y%m%d")),
    "localtime": seeded_by(lambda: time.localtime().tm_yday),
    "hour": seeded_by(lambda: time.time() // 3600),
    "imported clock": seeded_by(lambda: now()),
    "datetime": seeded_by(lambda: datetime.datetime.now().timestamp()),
    "pid": seeded_by(os.getpid),
    "own generator": (own_generator(np.random.default_rng), "mid/rng"),
    "new generator": (
        having(setting(), None, lambda _: 1 + random.Random().random()),
        "mid/output",
    ),
    "global": (having(setting(), count_in_a_global, lambda _: 1 + CALLS / 100), "mid/CALLS"),
    "global, later": (
        having(setting(), count_in_a_global, lambda _: 1 + (CALLS > 500)),
        "mid/CALLS",
    ),
    "global dict": (
        having(
            setting(), lambda *_: SHARED.update(peak=SHARED["peak"] * 0.9), lambda _: SHARED["peak"]
        ),
        "mid/SHARED.peak",
    ),
    "class": (
        having(setting(), count_in_the_class, lambda self: 1 + getattr(self, "seen", 0) / 100),
        "mid/Stateful.seen",
    ),
    "closure": (with_a_closure(), "mid/calls"),
    "clock": (having(setting(), None, lambda _: 1 + int(time.time()) % 100 / 100), "mid/output"),
    "hash": (having(setting(), None, lambda _: 1 + hash("mid") % 10**6 / 10**6), "mid/output"),
}


@pytest.mark.parametrize(("make", "tensor"), UNREPEATABLE.values(), ids=UNREPEATABLE)
def test_repeat_finds(make, tensor):
    assert found(make, "repeat", batches=rows(2)) == (tensor, "not-repeatable")


def test_repeat_finds_one_bit_and_a_tolerance_lets_it_through():
    class Noisy(Net):
        def forward(self, x):
            y = super().forward(x)
            ends = torch.from_numpy(np.random.default_rng().choice([-9.0, 9.0], y.shape)).float()
            return y + (y.detach().nextafter(ends) - y.detach())

    assert found(Noisy, "repeat", optimizer=None) == ("(model)/output", "not-repeatable")
    assert result(Noisy, "repeat", optimizer=None, tolerance={"*": (1e-5, 1e-6)})


def randomly_started():
    model = Net()
    model.fc1.weight.data += np.random.default_rng().random()
    return model


def with_an_iterator():
    start = lambda self: setattr(self, "gains", (1 + n / 8 for n in range(999)))  # noqa: E731
    return having(start, None, lambda self: next(self.gains))()


@pytest.mark.parametrize(
    "make", [own_generator(lambda: np.random.default_rng(0)), randomly_started, with_an_iterator]
)
def test_repeat_passes(make):
    result(make, "repeat").assert_agree()


def test_a_clock_and_a_pid_for_a_log_pass_and_are_put_back():
    def log(self, _):
        os.kill(os.getpid(), 0)
        self.log = now(), datetime.datetime.now()
        assert isinstance(self.log[1], datetime.datetime)

    before = now, datetime, os.getpid
    result(having(setting(), log), "repeat", batches=rows(2)).assert_agree()
    assert (now, datetime, os.getpid) == before


@pytest.mark.parametrize(
    "clock", [lambda: time.time(), lambda: datetime.datetime.now().timestamp()]
)
def test_the_later_clock_sets_off_no_timer_and_is_not_that_of_other_threads(clock):
    start, ages, leads = clock(), [], []
    real = functools.partial(time.time)

    def look(*_):
        ages.append(clock() - start)
        leads.append(pool.submit(lambda: clock() - real()).result())

    with ThreadPoolExecutor(1) as pool:
        result(Net, "repeat", batches=rows(1), before_step=look).assert_agree()
    assert 7 < max(ages) < 600 and max(leads) < 1


def test_a_given_time_is_formatted_as_it_is():
    make, _ = seeded_by(lambda: time.strftime("%Y%m%d", time.gmtime(0)))
    result(make, "repeat", batches=rows(1)).assert_agree()


NAMES = {"a", "bb", "ccc"}


def in_turn(names):
    return 1 + sum(at * len(name) for at, name in enumerate(names)) / 16


@pytest.mark.skipif(not sys.flags.hash_randomization, reason="every process has the same order")
@pytest.mark.parametrize("order", [list, sorted])
def test_repeat_finds_the_order_of_a_set_of_strings(order):
    held, given = NAMES, ["a", "bb", "ccc"]
    for make in (
        having(setting(n=NAMES), None, lambda self: in_turn(order(self.n))),
        having(setting(), None, lambda _: in_turn(order(NAMES))),
        having(lambda s: setattr(s, "n", order(set(given))), None, lambda s: in_turn(s.n)),
        having(setting(), None, lambda _: in_turn(order(set(given) - {"d"}))),
    ):
        verdict = result(make, "repeat", batches=rows(1)).verdict
        assert verdict == ("agree" if order is sorted else "diverge")
    assert NAMES is held and "set" not in globals()
    numbers = having(setting(), None, lambda _: in_turn("x" * n for n in set(map(len, given))))
    result(numbers, "repeat", batches=rows(1)).assert_agree()


@dataclasses.dataclass(frozen=True, slots=True)
class Skipped:
    names: frozenset = frozenset(NAMES)


def test_sets_in_another_order_are_still_sets():
    def listed(value):
        return sorted(value) if type(value) is set else [value]

    skipped, saved = Skipped(), []
    for make, before_step in (
        (having(lambda s: setattr(s, "n", listed({"a", "b"})), None, lambda s: len(s.n)), None),
        (having(lambda s: setattr(s, "n", skipped), None, lambda s: len(s.n.names)), None),
        (having(setting(n=NAMES)), lambda model, _: saved.append(pickle.dumps(model.mid.n))),
    ):
        result(make, "repeat", batches=rows(1), before_step=before_step).assert_agree()
    assert type(skipped.names) is frozenset and b"qparity" not in b"".join(saved)


@pytest.mark.parametrize("kind", [np.random.default_rng, np.random.RandomState])
@pytest.mark.parametrize("seed", [None, 0])
def test_a_generator_of_the_losss_needs_a_seed(kind, seed):
    noise, idle = kind(seed), kind()

    def loss(output, target):
        return F.cross_entropy(output, target) * (1 + noise.random()) if idle else None

    report = checkup(Net, "repeat", "resume", loss=loss, batches=rows(1))
    assert "that your checkpoint holds the generator noise" in str(report.results["resume"])
    if seed is None:
        assert "noise was made without a seed" in report.results["repeat"].reason
    else:
        report.assert_agree()


def test_no_loss_is_laid_to_a_checkpoint_if_the_step_is_not_repeatable():
    given = result(UNREPEATABLE["new generator"][0], "resume")
    assert given.verdict == "inconclusive" and "not repeatable" in given.reason


# resume


def follow(self, x):
    self.n = 0.9 * self.n + 0.1 * x.abs().max()


def late(limit):
    return lambda self: 1 + float(self.n >= limit)


def later_under_a_saved_counter(self, x):
    follow(self, x)
    self.steps += 1


def counted_in_a_buffer(self):
    self.register_buffer("steps", torch.tensor(0))
    self.n = torch.ones(())


def cool(self, _):
    self.n *= 0.999


LOST = {
    "temperature": having(setting(n=1.0), cool, lambda self: 1 + (self.n < 0.5)),
    "period of two factors": having(
        setting(n=1, epoch=391, every=3), count, lambda s: 1 + (s.n % (s.epoch * s.every) == 0)
    ),
    "histogram": having(
        setting(n=torch.zeros(8)),
        lambda self, x: self.n.add_(x.histc(8)),
        lambda self: 1 + (self.n.sum() > 50000),
    ),
    "tensor": having(setting(n=torch.ones(())), follow, lambda self: self.n),
    "one bit": having(
        setting(n=1.0), lambda self, _: setattr(self, "n", self.n + 2**-23), lambda self: self.n
    ),
    "counter": having(setting(n=1), count, lambda self: self.n),
    "flag": having(setting(n=False), lambda s, x: s.n or (s.peak.fill_(2), setattr(s, "n", True))),
    "buffer": having(unsaved(lambda: torch.ones(())), follow, lambda self: self.n),
    "random buffer": having(unsaved(lambda: 1 + torch.rand(())), None, lambda self: self.n),
    "history": having(
        setting(n=collections.deque([1.0], 8)),
        lambda self, x: self.n.append(float(x.max())),
        lambda self: sum(self.n),
    ),
    "warm-up": having(setting(n=0, limit=1000), count, lambda self: 1 + (self.n >= self.limit)),
    "computed warm-up": having(setting(n=0), count, late(sum(range(99)))),
    "warm-up in a buffer": having(unsaved(lambda: torch.zeros(())), count, late(1000)),
    "tokens": having(setting(n=0), count, lambda self: 1 + (self.n > 10**10)),
    "in a list": having(
        setting(n=[0]), lambda s, _: s.n.append(s.n.pop() + 1), lambda s: 1 + (s.n[0] > 100)
    ),
    "one late step": having(setting(n=0), count, lambda self: 1 + (self.n == 777)),
    "now and then": having(setting(n=0), count, lambda self: 1 + (self.n % 250 == 249)),
    "countdown": having(
        setting(n=500), lambda s, _: setattr(s, "n", s.n - 1), lambda self: 1 + (self.n < 0)
    ),
    "calibration": having(
        setting(n=[]), lambda self, x: self.n.append(1), lambda self: 1 + (len(self.n) > 300)
    ),
    "iterator": having(
        lambda self: setattr(self, "n", itertools.count()), None, lambda s: 1 + (next(s.n) > 900)
    ),
    "read late": having(
        counted_in_a_buffer, later_under_a_saved_counter, lambda s: s.n if s.steps > 400 else 1
    ),
    "read in eval": having(
        setting(n=1.0), lambda s, x: setattr(s, "n", x.max()), lambda s: 1 if s.training else s.n
    ),
    "lazy buffer": having(setting(), lambda s, x: s.register_buffer("n", x.max())),
    "resized buffer": having(
        lambda s: s.register_buffer("n", torch.zeros(0)), lambda s, x: setattr(s, "n", x.amax(0))
    ),
    "buffer that was None": having(
        lambda s: s.register_buffer("n", None), lambda s, x: setattr(s, "n", x.max())
    ),
}


@pytest.mark.parametrize("make", LOST.values(), ids=LOST)
def test_resume_names_what_is_lost(make):
    assert found(make, "resume", batches=rows(2)) == ("mid/n", "not-in-checkpoint")


class Tracker:
    __slots__ = ("peak",)

    def __init__(self):
        self.peak = 1.0


def track(self, x):
    self.tracker.peak += float(x.max())


@pytest.mark.parametrize(
    ("make", "tensor"),
    [
        (having(setting(tracker=Tracker()), track, lambda s: s.tracker.peak), "mid/tracker.peak"),
        (own_generator(lambda: np.random.default_rng(0)), "mid/rng"),
        (UNREPEATABLE["global, later"][0], "mid/CALLS"),
    ],
)
def test_resume_looks_beyond_a_modules_own_attributes(make, tensor):
    assert found(make, "resume") == (tensor, "not-in-checkpoint")


@pytest.mark.parametrize("cache", [functools.cache, functools.lru_cache, functools.lru_cache(1)])
def test_resume_finds_state_in_a_functions_cache(cache):
    table = cache(lambda name: {})
    make = having(setting(), lambda s, x: s.peak.copy_(table("mid").setdefault("n", x.max())))
    assert found(make, "resume")[1] == "not-in-checkpoint" and not table("mid")
    pure = cache(lambda size: size / 32)
    result(having(setting(), None, lambda _: pure(32) * pure(16)), "resume").assert_agree()


@pytest.mark.parametrize("kind", [staticmethod, classmethod, property, lambda each: each])
def test_resume_finds_state_in_a_methods_cache(kind):
    class Caching(Sound):
        table = kind(functools.lru_cache(lambda *_: {}))

        def observe(self, x):
            table = self.table if kind is property else self.table()
            self.peak.copy_(table.setdefault("n", x.detach().max()))

    before = vars(Caching)["table"]
    assert result(lambda: Net(Caching), "resume", batches=rows(2)).verdict == "diverge"
    assert vars(Caching)["table"] is before


@pytest.mark.parametrize("cache", [functools.cache, functools.lru_cache])
def test_a_module_that_the_loss_takes_from_a_cache_is_put_back(cache):
    teacher = cache(lambda: nn.BatchNorm1d(1))
    norm = teacher()
    loss = lambda output, _: teacher()(output[:, :1]).pow(3).mean()  # noqa: E731
    result(Net, "repeat", batches=rows(1), loss=loss)
    assert norm.num_batches_tracked == 0 and norm.weight.grad is None


def test_a_cached_result_goes_by_the_name_of_its_tensor():
    top = functools.lru_cache(lambda weight: weight.detach().abs().max())

    class Stale(Net):
        def forward(self, x):
            return super().forward(x) * top(self.fc1.weight)

    assert found(Stale, "resume", batches=rows(2))[0].endswith("(fc1.weight)")


def test_a_cache_keeps_what_the_user_has_put_there():
    before = config = functools.lru_cache(lambda name: {"gain": None})
    config("mid")["gain"] = config(name="mid")["gain"] = 2
    make = having(setting(), None, lambda _: config("mid")["gain"] / config(name="mid")["gain"])
    checkup(make, "repeat", "resume", batches=rows(1)).assert_agree()
    assert config is before and config.cache_info().currsize == 2


def test_resume_finds_what_before_step_reads_much_later():
    def freeze(model, step):
        if step == 100:
            model.mid.peak.fill_(model.mid.n)

    make = having(setting(n=1.0), follow)
    assert found(make, "resume", before_step=freeze) == ("mid/n", "not-in-checkpoint")
    saved = having(lambda self: self.register_buffer("n", torch.ones(())), follow)
    result(saved, "resume", before_step=freeze).assert_agree()


def test_resume_finds_a_switch_that_was_thrown_once():
    make = having(setting(n=1), None, lambda self: self.n)
    once = lambda model, step: step == 1 and setattr(model.mid, "n", 2)  # noqa: E731
    assert found(make, "resume", before_step=once) == ("mid/n", "not-in-checkpoint")
    assert result(
        make, "resume", before_step=lambda m, step: setattr(m.mid, "n", [1, 2, 3, 4][step])
    )


def test_resume_names_a_weight_that_was_frozen():
    once = lambda model, step: step == 1 and model.fc2.weight.requires_grad_(False)  # noqa: E731
    assert found(Net, "resume", before_step=once)[0] == "fc2/weight.requires_grad"


class Extra(Sound):
    n = 1

    def scale(self):
        self.n += self.training
        return super().scale() * self.n

    def get_extra_state(self):
        return {"n": self.n}

    def set_extra_state(self, state):
        self.n = state["n"]


def test_extra_state_comes_back_only_if_it_is_set():
    forgetful = type("Forgetful", (Extra,), {"set_extra_state": lambda self, state: None})
    assert result(lambda: Net(Extra), "resume")
    assert found(lambda: Net(forgetful), "resume") == ("mid/n", "not-in-checkpoint")


class Guarded(Sound):
    def observe(self, x):
        if torch._C._current_graph_task_id() == -1:
            super().observe(x)


def guarded(make=Guarded):
    model = Net(make)
    for each in (model.first, model.early, model.last):
        each.__class__ = Guarded
    return model


class Harmless(Guarded):
    def __init__(self):
        super().__init__()
        self.calls, self.table, self.log = 0, None, []
        self.register_buffer("seen", torch.tensor(0))
        self.register_buffer("latest", torch.zeros(()))

    def forward(self, x):
        self.calls, self.last = self.calls + 1, x
        self.seen += self.training and torch._C._current_graph_task_id() == -1
        self.latest.copy_(x.detach().max())
        if self.calls % 100 == 1:
            self.log.append((time.time(), float(self.latest)))
        if self.table is None:
            self.table = torch.arange(32.0).cos()
        return super().forward(x) * self.table


def test_state_that_is_never_read_is_no_difference():
    checks = "repeat", "resume", "eval", "recompute"
    checkup(lambda: guarded(Harmless), *checks, batches=rows(1)).assert_agree()


def scheduled(kind, **settings):
    def make(params):
        optimizer = torch.optim.AdamW(params)
        return types.SimpleNamespace(optimizer=optimizer, schedule=kind(optimizer, **settings))

    def step(model, made, batch):
        made.optimizer.zero_grad()
        (loss := F.cross_entropy(model(batch[0]), batch[1])).backward()
        made.optimizer.step()
        made.schedule.step()
        return loss

    return {"optimizer": make, "step": step}


class Decay:
    def __init__(self, optimizer):
        self.optimizer, self.steps = optimizer, 0

    def step(self):
        self.steps += 1
        self.optimizer.param_groups[0]["lr"] = 1e-3 if self.steps < 600 else 1e-4


class StaleDecay:
    """Loading gives the optimizer other groups."""

    def __init__(self, optimizer):
        self.groups = optimizer.param_groups

    def step(self):
        self.groups[0]["lr"] *= 0.9


class Forgetful(torch.optim.SGD):
    def state_dict(self):
        return super().state_dict() | {"state": {}}


def test_a_step_of_the_users_with_a_scheduler_passes():
    options = scheduled(torch.optim.lr_scheduler.CosineAnnealingLR, T_max=10)
    checkup(Net, **options).assert_agree()


def test_a_schedule_may_end_with_the_batches():
    def cycle(optimizer):
        return torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=4)

    class Ending(torch.optim.lr_scheduler.StepLR):
        def step(self):
            assert self.last_epoch < 4
            super().step()

    for options in (scheduled(cycle), scheduled(Ending, step_size=1)):
        checkup(Net, "repeat", "resume", "eval", **options).assert_agree()
        assert found(LOST["warm-up"], "resume", **options) == ("mid/n", "not-in-checkpoint")


@pytest.mark.parametrize(
    ("options", "name"),
    [
        (scheduled(Decay), "schedule.steps"),
        (scheduled(StaleDecay), "schedule.groups"),
        ({"optimizer": lambda p: Forgetful(p, lr=0.05, momentum=0.9)}, "state.fc1.weight"),
    ],
)
def test_resume_names_what_an_optimizer_loses(options, name):
    assert found(Net, "resume", **options) == (f"(optimizer)/{name}", "optimizer-state-lost")


# eval


def observing(observe, start=lambda self: None, scale=lambda self: 1):
    parts = {"observe": lambda self, x: observe(self, x.detach().abs().max())}
    kind = type(having(start, None, scale)().mid)
    return lambda: Net(type("Observing", (kind,), parts))


def unguarded(self, peak):
    self.peak.lerp_(peak, 0.1)


def start_once(self, peak):
    if not self.n:
        self.peak.copy_(peak)
        self.n = True


def maximum(self, peak):
    self.peak.copy_(self.peak.maximum(peak))


IN_EVAL = {
    "first batch": (observing(start_once, setting(n=False)), "n"),
    "saved counter": (observing(count, lambda s: s.register_buffer("n", torch.tensor(0))), "n"),
    "temperature": (observing(cool, setting(n=1.0), lambda self: 1 + (self.n < 0.5)), "n"),
    "average": (observing(unguarded), "peak"),
    "maximum": (observing(lambda self, peak: self.peak.copy_(self.peak.maximum(4 * peak))), "peak"),
    "no_grad is its guard": (
        observing(lambda s, x: torch.is_grad_enabled() and unguarded(s, x)),
        "peak",
    ),
    "attribute": (observing(follow, setting(n=1.0), lambda self: self.n), "n"),
    "warm-up": (observing(count, setting(n=0), late(1000)), "n"),
    "only saved": (observing(follow, lambda s: s.register_buffer("n", torch.ones(()))), "n"),
}


@pytest.mark.parametrize(("make", "name"), IN_EVAL.values(), ids=IN_EVAL)
def test_eval_finds(make, name):
    assert found(make, "eval", batches=rows(2)) == (f"mid/{name}", "observer-updated-in-eval")


class Maximum(Sound):
    def observe(self, x):
        maximum(self, x.detach().abs().max() + 0 * self.peak.clamp_(min=6))


def test_eval_finds_a_maximum_behind_tokens_and_a_norm_but_not_one_of_a_fixed_weight():
    def make():
        layers = nn.Embedding(9, 8), nn.LayerNorm(8), Maximum(), nn.Linear(8, 4)
        return nn.Sequential(*layers)

    tokens = [(torch.arange(8).roll(n), target) for n, (_, target) in enumerate(rows(2))]
    assert found(make, "eval", batches=tokens) == ("2/peak", "observer-updated-in-eval")

    class Layer(nn.Linear):
        def forward(self, x):
            return F.linear(x, self.quantizer(self.weight * 2))

    def with_a_weight():
        (layer := Layer(16, 4)).quantizer = Maximum()
        return layer

    result(with_a_weight, "eval").assert_agree()


def test_a_model_need_not_be_fit_for_evaluation_before_it_has_trained():
    make = having(setting(), lambda s, x: setattr(s, "n", 1), lambda self: self.n)
    given = result(make, "eval")
    assert given and "before step 0" in str(given)


def test_eval_finds_it_under_a_step_of_the_users_and_with_one_batch():
    options = scheduled(torch.optim.lr_scheduler.StepLR, step_size=1)
    assert found(IN_EVAL["maximum"][0], "eval", batches=rows(1), **options)[0] == "mid/peak"


def test_eval_finds_a_layer_that_the_mode_does_not_reach():
    class Stuck(nn.BatchNorm1d):
        def train(self, mode=True):
            return self

    assert result(lambda: Net(lambda: nn.BatchNorm1d(32)), "eval")
    assert found(lambda: Net(lambda: Stuck(32)), "eval") == ("mid/running_mean", "mode-frozen")


def calling(function):
    return lambda: Net(type("Calling", (nn.Module,), {"forward": function}))


def attend(x, rate):
    return F.scaled_dot_product_attention(*[x[None]] * 3, dropout_p=rate)[0]


DROPOUTS = {
    "function": lambda x, on: F.dropout(x, 0.1, on),
    "module": lambda x, on: nn.Dropout(0.1).train(on)(x),
    "attention": lambda x, on: attend(x / 8, 0.1 * on),
    "rare path": lambda x, on: x * x.new_empty(len(x), 1).bernoulli_(0.999) if on else x,
}


@pytest.mark.parametrize("drop", DROPOUTS.values(), ids=DROPOUTS)
def test_eval_finds_dropout_that_stays_on(drop):
    stuck = calling(lambda _, x: drop(x, True))
    assert found(stuck, "eval", batches=rows(1)) == ("mid/output", "mode-frozen")
    assert result(stuck, "eval", batches=rows(1), accept={"mid": "Monte Carlo dropout"})
    result(calling(lambda s, x: drop(x, s.training)), "eval", batches=rows(1)).assert_agree()


@pytest.mark.parametrize(
    "sample",
    [
        lambda _, x: x + torch.randn_like(x),
        lambda _, x: x * torch.bernoulli(x.detach().sigmoid()),
        lambda _, x: (F.dropout(x), x)[1],
    ],
)
def test_a_model_may_sample_in_eval_mode(sample):
    result(calling(sample), "eval", batches=rows(1)).assert_agree()


# recompute and compile


def test_recompute_finds_an_observer_that_runs_twice_and_passes_a_guarded_one():
    assert found(lambda: guarded(Sound), "recompute") == ("mid/peak", "observer-updated-twice")
    result(guarded, "recompute", batches=rows(2)).assert_agree()


def test_recompute_finds_a_counter_that_is_read_much_later():
    class Counting(Guarded):
        n = 0

        def scale(self):
            self.n += 1
            return super().scale() * (1 + (self.n > 1000))

    assert found(lambda: guarded(Counting), "recompute") == ("mid/n", "observer-updated-twice")


@pytest.mark.parametrize("reentrant", [False, True])
def test_recompute_takes_a_models_own_checkpoints(reentrant):
    class Lean(Net):
        def middle(self, x):
            return checkpoint(lambda x: self.mid(x).tanh(), x, use_reentrant=reentrant)

    assert found(Lean, "recompute", batches=rows(1)) == ("mid/peak", "observer-updated-twice")
    result(lambda: Lean(Guarded), "recompute", batches=rows(2)).assert_agree()


@pytest.mark.parametrize("reentrant", [False, True])
def test_recompute_takes_a_checkpoint_in_the_step(reentrant):
    def step(model, optimizer, batch):
        optimizer.zero_grad()
        output = checkpoint(model, batch[0].clone().requires_grad_(), use_reentrant=reentrant)
        (loss := F.cross_entropy(output, batch[1])).backward()
        optimizer.step()
        return loss

    options = {"step": step, "batches": rows(1)}
    given = found(lambda: guarded(Sound), "recompute", **options)
    assert given == ("mid/peak", "observer-updated-twice")
    result(guarded, "recompute", **options).assert_agree()


def test_recompute_takes_a_checkpoint_that_is_a_hook_of_the_model():
    given = found(lambda: composable(guarded(Sound)), "recompute", batches=rows(1))
    assert given == ("mid/peak", "observer-updated-twice")
    result(lambda: composable(guarded()), "recompute", batches=rows(1)).assert_agree()


class Again(torch.autograd.Function):
    @staticmethod
    def forward(context, layer, x):
        context.layer, context.x = layer, x
        return layer(x)

    @staticmethod
    def backward(context, gradient):
        with torch.enable_grad():
            context.layer(x := context.x.detach().requires_grad_()).backward(gradient)
        return None, x.grad


def test_a_home_made_checkpoint_is_found_or_leaves_it_open():
    class Lean(Net):
        def middle(self, x):
            return Again.apply(self.mid, x)

    assert found(Lean, "recompute") == ("mid/peak", "observer-updated-twice")
    assert found(lambda: Lean(nn.Dropout), "recompute")[0] == "mid/output"
    assert "cannot be switched off" in result(lambda: Lean(Guarded), "recompute").reason


def test_recompute_lets_the_model_write_into_its_input():
    make = lambda: nn.Sequential(nn.ReLU(inplace=True), guarded())  # noqa: E731
    result(make, "recompute", batches=rows(1)).assert_agree()


@pytest.mark.parametrize(
    ("draw", "tensor"),
    [
        (lambda self: self.rng.random(), "mid/rng"),
        (lambda _: np.random.rand(), "mid/output"),
        (lambda _: random.random(), "mid/output"),
    ],
)
def test_recompute_names_the_layer_that_draws_anew(draw, tensor):
    class Noisy(Guarded):
        def __init__(self):
            super().__init__()
            self.rng = random.Random(0)

        def scale(self):
            return super().scale() * (1 + draw(self))

    assert found(lambda: guarded(Noisy), "recompute", batches=rows(1)) == (tensor, "mask-redrawn")


def test_recompute_names_the_layer_that_starts_itself():
    class Calibrating(Guarded):
        n, total = 0, 1.0

        def forward(self, x):
            if self.n < 2:
                self.n, self.total = self.n + 1, self.total + float(x.detach().max())
            return super().forward(x) * torch.tensor(self.total)

    class Starting(Guarded):
        n = 0

        def forward(self, x):
            if not self.n:
                self.n = float(x.square().mean())
            return super().forward(x)

    for kind in (Calibrating, Starting):
        given = result(functools.partial(guarded, kind), "recompute")
        assert given.first.layer == "mid", given


def test_recompute_needs_a_backward_pass():
    assert result(guarded, "recompute", loss=None, optimizer=None).verdict == "inconclusive"


@pytest.mark.slow
def test_compile_holds_the_compiled_model_to_the_plain_one(monkeypatch):
    class Otherwise(Sound):
        def scale(self):
            return super().scale() * (2 if torch.compiler.is_compiling() else 1)

    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda model: real(model, backend="aot_eager"))
    options = {"batches": rows(2), "optimizer": momentum}
    result(lambda: nn.Sequential(nn.Linear(16, 4), Sound()), "compile", **options).assert_agree()
    given = result(lambda: nn.Sequential(nn.Linear(16, 4), Otherwise()), "compile", **options)
    assert given.first.layer == "1"
