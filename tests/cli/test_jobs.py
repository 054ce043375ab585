"""Small runs that put every thread to work. scripts/test-threads runs them under TSan."""

import pytest

STAGES = "".join(
    f'[[stage]]\nkind = "{kind}"\n' for kind in ("prepare", "train", "convert", "export")
)


@pytest.fixture
def small(qparity, root):
    def write(name, more=""):
        base = root / "fixtures/faults/scenarios/small.toml"
        (qparity.folder / f"{name}.toml").write_text(f'extends = "{base}"\n{more}\n')
        return f"{name}.toml"

    return write


@pytest.mark.parametrize(
    ("words", "code"),
    [
        ([], 0),
        (["--mode", "free", "--capture", "all"], 0),
        (["--fault", "scale-read-early"], 1),
        (["--fault", "is-test-ignored,side=both", "--accept", "*=known"], 0),
        (["--fault", "weight-error-1e-4,side=both,step=2", "--keep-going"], 1),
    ],
)
def test_threads_give_the_verdict_of_one(qparity, small, words, code):
    run = ("run", small("s"), "--steps", 7, *words, "--threads")
    assert qparity.json(*run, 4, code=code) == qparity.json(*run, 1, code=code)


def test_jobs_give_what_each_gives_alone(qparity, small, linear):
    scenarios = [
        small("scalar", 'fault = "no-simd"'),
        small("sound"),
        small("faulty", 'fault = "old-scale,side=both,step=2"'),
        small("onednn", '[eager]\nkernels = "onednn"\n[static]\nkernels = "onednn"'),
        linear("staged.toml", STAGES),
    ]
    run = ("run", *scenarios, "--steps", 5)
    alone = qparity.json(*run, "--threads", 1, "--out", "alone", code=1)
    together = qparity.json(*run, "--threads", 10, "--jobs", 5, "--out", "together", code=1)
    assert [each["verdict"] for each in together] == ["agree", "agree", "diverge", "agree", "agree"]
    for field in ("first", "compared", "near_ties", "loss"):
        assert [each.get(field) for each in together] == [each.get(field) for each in alone]
    for name in ("scalar", "sound", "onednn", "staged"):
        dumps = (f"{folder}/{name}/static.h5" for folder in ("alone", "together"))
        qparity("diff", *dumps, "--rtol", 0, code=0)
