"""The debugger, with its commands on standard input."""

import re
import shutil
import subprocess

import h5py
import numpy as np
import pytest

MODEL = """
[model]
layers = [
  { name = "fc1", op = "linear", out_features = 16 },
  { name = "relu", op = "relu" },
  { name = "fc2", op = "linear", out_features = 3 },
]

[[quantize]]
input = { kind = "paddle.moving_average_abs_max", rate = 0.95 }
weight = "paddle.abs_max"

[data]
input = "x.npy"
target = "y.npy"

[optimizer]
kind = "sgd"
learning_rate = 0.05
momentum = 0.9
weight_decay = 0.001

[schedule]
steps = 70
batch_size = 8
eval_every = 6
"""
EVAL_FAULT = "is-test-ignored,layer=fc1.input_quant"


def write_model(folder, seed=0):
    random = np.random.default_rng(seed)
    np.save(folder / "x.npy", random.normal(size=(64, 12)).astype("float32"))
    np.save(folder / "y.npy", random.integers(3, size=64))
    (folder / "model.toml").write_text(MODEL)


class Debugger:
    def __init__(self, qparity):
        self.qparity = qparity
        self.folder = qparity.folder

    def __call__(self, words, *commands, errors=0, env=None):
        """The opening text, then each command's output."""
        script = "".join(f"echo ~~~\n{command}\n" for command in commands)
        done = self.qparity("debug", *words.split(), input=script, code=2 if errors else 0, env=env)
        self.errors = " ".join(done.stderr.split())
        assert self.errors.count("error:") == errors, done.stderr
        return done.stdout.split("~~~\n")

    def record(self, out, *flags, code=1):
        return self.qparity.json("run", "model.toml", "--out", out, *flags, code=code)["first"]


def place(text):
    """Of the last stop shown: the step, the layer and the phase."""
    step, layer, phase = re.findall(r"^step (\d+) \(.*\), (\S+), (\w+)$", text, re.MULTILINE)[-1]
    return int(step), layer, phase


def flat(text):
    return " ".join(text.split())


def row(text, label):
    """The numbers in a table's row."""
    line = next(each for each in text.splitlines() if each.strip().startswith(label))
    return [float(each) for each in line.strip()[len(label) :].split("<-")[0].split()]


@pytest.fixture(scope="module")
def debug(shared_qparity):
    write_model(shared_qparity.folder)
    debugger = Debugger(shared_qparity)
    debugger.record("eval", "--fault", EVAL_FAULT)
    debugger.record("clean", code=0)
    debugger.record("whole", "--capture", "all", code=0)
    return debugger


@pytest.fixture
def fresh(qparity):
    """With data of its own, to remove or to change."""
    write_model(qparity.folder)
    return Debugger(qparity)


def stored(debug, run, side, key, step):
    with h5py.File(debug.folder / run / f"{side}.h5") as dump:
        return dump[key][step]


def test_a_folder_opens_at_its_first_divergence_with_the_dumps_numbers(debug):
    (opening,) = debug("eval")
    assert place(opening) == (6, "fc1.input_quant", "update")
    eager, static, referee = row(opening, "value")[:3]
    assert np.float32(eager) == stored(debug, "eval", "eager", "fc1.input_quant/state", 6)
    assert np.float32(static) == stored(debug, "eval", "static", "fc1.input_quant/state", 6)
    assert referee == eager != static
    assert "DIVERGES" in opening
    assert "<- static" in opening


@pytest.mark.parametrize(
    "fault",
    [
        "start-values,layer=fc1.input_quant",
        "tie-rounding,layer=fc1.input_quant",
        "weight-error-1e-4,layer=fc1,side=eager",
        "dropped-gradient,layer=fc2.input_quant,step=55",
        "momentum-lost,layer=fc2",
        "shared-qmax-128,layer=fc2.input_quant,step=9",
    ],
)
def test_it_lands_where_the_run_did_from_a_folder_and_live(fresh, fault):
    first = fresh.record("run", "--fault", fault)
    hinted = f"run --layer {first['layer']} --step {first['step']}"
    live = fresh(f"model.toml --fault {fault}", "continue")[1]
    for text in (
        fresh("run")[0],
        fresh(hinted)[0],
        fresh("run --step 0", "goto divergence")[1],
        live,
    ):
        assert place(text)[0] == first["step"]
        assert re.search(rf"^  {first['tensor']}\S*( \[.*\])?: DIVERGES", text, re.MULTILINE)
        assert f"wrong {first['side']}:" in flat(text)


def test_step_goes_through_a_layer_and_its_quantizers_and_back_retraces_it(debug):
    inside = ["scale", "clip", "round", "dequantize"]
    expected = [
        *(("fc1.input_quant", each) for each in ["observe", "update", "update", "update", *inside]),
        *(("fc1.weight_quant", each) for each in ["observe", "update", *inside]),
        ("fc1", "forward"),
        ("relu", "forward"),
        *[("fc1", "backward")] * 2,
        ("fc1.weight_quant", "backward"),
        *[("fc1", "optimizer")] * 4,
    ]
    count = len(expected)
    texts = debug("clean --layer fc1 --step 2", *["step"] * count, *["back"] * count)
    assert [place(each) for each in texts[:count]] == [(2, *each) for each in expected]
    assert place(texts[count]) == (3, "fc1.input_quant", "observe")
    assert texts[count + 1 : -1] == texts[count - 1 : 0 : -1]


def test_next_finish_and_stepi_take_larger_strides(debug):
    start = "model.toml --layer fc1"
    assert [place(each)[1:] for each in debug(start, "next", "n 2", "reverse-next")[1:]] == [
        ("fc1.input_quant", "dequantize"),
        ("relu", "forward"),
        ("fc1.weight_quant", "dequantize"),
    ]
    assert [place(each)[1:] for each in debug(start, "finish", "finish", "finish")[1:]] == [
        ("relu", "forward"),
        ("fc1.weight_quant", "backward"),
        ("fc1", "optimizer"),
    ]
    lines = [int(re.search(r"=> +(\d+)", each)[1]) for each in debug(start, *["stepi"] * 4)]
    assert lines == sorted(set(lines))


def test_a_fused_instruction_is_stepped_into_with_its_line_of_the_op_list(debug):
    _, _, inside, after, listed = debug("model.toml --layer fc1", "n 2", "step", "step", "list")
    ops = debug.qparity("ops", "model.toml", code=0).stdout
    number, text = re.search(r"(\d+) +relu +(.*relu\(matmul.*?)  ->", ops).groups()
    assert "fc1/output [8, 16]: fused away on static" in inside
    for each in (inside, after, listed):
        assert f"=> {number} fc1+relu {text}" in flat(each)
    assert len(listed.splitlines()) == 11


def test_the_inside_of_a_quantizer_is_what_numpy_makes_of_it(debug):
    names = ["input", "scale", "scaled", "clipped", "level", "output"]
    texts = debug(
        "clean --layer fc2.input_quant --step 1",
        *(f"save static {name} {name}.npy" for name in names),
        "step 5",
    )
    x, scale, scaled, clipped, level, output = (np.load(debug.folder / f"{n}.npy") for n in names)
    np.testing.assert_allclose(scaled, x / scale * 127, rtol=1e-6)
    np.testing.assert_array_equal(clipped, np.clip(scaled, -127, 127))
    np.testing.assert_array_equal(level, np.floor(clipped + 0.5))
    np.testing.assert_allclose(output, level * scale / 127, rtol=1e-6)
    assert f"{np.sum(scaled > 127.5)} of 128 elements clipped" in texts[-1]
    assert np.any(scaled > 127.5)


def test_a_replayed_step_and_a_live_one_have_the_bits_that_a_full_capture_stored(debug):
    expected = stored(debug, "whole", "eager", "relu/output", 57)
    for run in ("clean", "model.toml", "whole"):
        texts = debug(f"{run} --step 68", "goto 3", "goto +54", "save relu out")
        assert "note" not in "".join(texts)
        np.testing.assert_array_equal(np.load(debug.folder / "out.eager.npy"), expected)
        referee = np.load(debug.folder / "out.referee.npy")
        assert referee.dtype == np.float64
        np.testing.assert_allclose(referee, expected, atol=1e-5)


def test_save_replaces_its_own_files_and_no_other(debug):
    data = (debug.folder / "x.npy").read_bytes()
    debug("clean", "save static relu own.npy", "save static fc2 own.npy")
    assert np.load(debug.folder / "own.npy").shape == (8, 3)
    debug("clean", "save static fc2 x.npy", errors=1)
    assert (debug.folder / "x.npy").read_bytes() == data


def test_seed_and_bits_reach_a_live_scenario(debug):
    debug.record("other", "--seed", 5, "--bits", 4, "--steps", 3, "--capture", "all", code=0)
    debug("model.toml --seed 5 --bits 4 --step 2", "save static fc2 live.npy")
    expected = stored(debug, "other", "static", "fc2/output", 2)
    np.testing.assert_array_equal(np.load(debug.folder / "live.npy"), expected)
    assert "for a scenario" in debug.qparity("debug", "clean", "--seed", 5, code=2).stderr


def test_print_stats_and_save_take_subscripts_as_numpy_does(debug):
    gradient = stored(debug, "clean", "static", "fc1/weight.grad", 4)
    _, printed, stats, _, whole, history = debug(
        "clean --step 4 --layer fc1",
        "print weight.grad[-1, 2:8:3]",
        "stats fc1/weight.grad[:5]",
        "save static weight.grad[1:3, ::4] part.npy",
        "p weight.grad",
        "history weight.grad[0, 1] 3",
    )
    assert len(printed.splitlines()) == 4
    assert np.float32(row(printed, "[15, 5]")[1]) == gradient[-1, 5]
    part = gradient[:5].astype("float64")
    for label, value in {
        "max": part.max(),
        "mean": part.mean(),
        "zeros": np.sum(part == 0),
    }.items():
        assert row(stats, label)[1] == pytest.approx(value, rel=1e-5)
    np.testing.assert_array_equal(np.load(debug.folder / "part.npy"), gradient[1:3, ::4])
    assert "182 more" in whole
    assert "steps 2 to 4" in history
    assert (
        np.float32(row(history, "3 ")[1])
        == stored(debug, "clean", "static", "fc1/weight.grad", 3)[0, 1]
    )


def test_a_histogram_has_a_mark_for_each_level_and_bars_only_there(debug):
    text = debug("model.toml --bits 3", "hist fc1.weight_quant")[1]
    *_, bars, ruler = (each[9:] for each in text.splitlines() if each[8:9] in ("│", "└"))
    levels = [column for column, mark in enumerate(ruler) if mark in "[┴]"]
    assert len(levels) == 7
    assert [column for column, mark in enumerate(bars) if mark != " "] == levels


def test_breakpoints_stop_at_a_layer_a_phase_and_a_step_in_both_directions(debug):
    texts = debug(
        "clean",
        *("break fc2 backward", "continue", "continue", "reverse-continue", "delete 1"),
        *("break step 40", "continue", "delete"),
        *("break round eval", "continue", "continue", "info breakpoints"),
    )
    assert [
        place(each) for each in texts if each.startswith("Breakpoint") and "\nstep" in each
    ] == [
        (0, "fc2", "backward"),
        (1, "fc2", "backward"),
        (0, "fc2", "backward"),
        (40, "data", "start"),
        (41, "fc1.input_quant", "round"),
        (41, "fc1.weight_quant", "round"),
    ]
    assert flat(texts[-1]) == "0 watch divergence 3 break round eval"


def test_watchpoints_fire_at_the_first_step_where_the_dump_says_they_hold(debug):
    losses = stored(debug, "whole", "static", "loss/output", slice(None))
    x = stored(debug, "whole", "static", "data/input", slice(None))
    scales = stored(debug, "whole", "static", "fc1.input_quant/scale", slice(None))
    shares = np.mean(np.abs(x) / scales[:, None, None] * 127 > 127.5, axis=(1, 2))
    for watch, step in {
        "loss/output < 0.7": np.flatnonzero(losses < 0.7)[0],
        "fc1.input_quant more than 1% clipped": np.flatnonzero(shares > 0.01)[0],
        "fc1.input_quant clipped>0.001 eval": next(s for s in range(6, 70, 7) if shares[s] > 0),
    }.items():
        assert place(debug("clean", f"watch {watch}", "continue")[2])[0] == step
    for watch in ("scale differs", "fc1.input_quant/scale changes eval"):
        text = debug("eval --step 0", "delete 0", f"watch {watch}", "continue")[3]
        assert place(text)[0] == 6
        assert "fc1.input_quant/scale: DIVERGES" in text


def test_a_nan_is_caught_where_it_appears(debug):
    texts = debug("model.toml", "set fc2/bias[1] = inf", "watch a NaN appears", "continue")
    assert place(texts[3]) == (0, "loss", "forward")
    assert "loss/output = " in texts[3]


def test_continue_says_when_nothing_diverges(debug):
    for run in ("clean", "model.toml --steps 9"):
        assert debug(run, "continue")[1].startswith("No further divergence")


def test_a_finding_on_a_probe_shows_the_tie_and_an_attribute_mends_it(fresh):
    fresh.record("run", "--fault", "round-type-0,layer=fc2.input_quant", "--steps", 8)
    opening, why, rounded, mended, onwards, undone = fresh(
        "run", "why", "back", "set static rounding = away", "continue", "undo"
    )
    assert "probe), fc2.input_quant, dequantize" in opening
    assert "exactly between two levels" in why
    eager, static, referee = row(rounded, re.search(r"worst \[.*?\]", rounded)[0])
    assert (abs(eager - static), referee) == (1, eager)
    assert "Nothing diverges" in mended
    assert "No further divergence: the run ends with step 7" in onwards
    assert "DIVERGES" in undone


def test_changing_another_attribute_does_not_mend_a_fault(fresh):
    fresh.record("run", "--fault", "truncation,layer=fc1.input_quant")
    assert "now in fc1.input_quant/output" in flat(fresh("run", "set rate = 0.5")[1])


def test_taking_the_other_sides_values_runs_on_beyond_the_dump_and_can_be_undone(debug):
    before = (debug.folder / "eval" / "static.h5").read_bytes()
    opening, one, rest, later, _, again = debug(
        "eval", "take eager", "take eager fc1", "goto 13", "undo all", "frame"
    )
    assert "is now in fc1.input_quant/accum" in one
    assert "Nothing diverges in step 6" in rest
    assert place(later) == (13, "fc1.input_quant", "update")
    assert opening.endswith(again)
    assert (debug.folder / "eval" / "static.h5").read_bytes() == before


def test_state_that_goes_wrong_only_at_the_end_of_a_step_can_be_taken_too(fresh):
    fresh.record("run", "--fault", "weight-decay-on-scale,layer=fc1.input_quant")
    opening, taken = fresh("run", "take eager fc1")
    assert place(opening)[1:] == ("fc1.input_quant", "end")
    assert "Nothing diverges" in taken


def test_a_changed_value_or_attribute_reaches_what_follows(debug):
    texts = debug(
        "model.toml --step 1 --layer fc2",
        *("set weight = 0", "set bias = 0", "print loss"),
        *("set optimizer/learning_rate = 0", "goto 4", "print loss"),
        *("set eager fc2.input_quant/bits = 4", "info changes"),
    )
    for text in (texts[3], texts[6]):
        assert row(text, "value")[:2] == pytest.approx([np.log(3)] * 2)
    assert "is now in fc2.input_quant/output" in flat(texts[7])
    assert len(texts[8].splitlines()) == 4


def test_why_follows_an_element_of_a_free_run_back_to_the_fault(debug):
    fault = "learning-rate,layer=fc1,step=2"
    text = debug(f"model.toml --mode free --fault {fault} --step 3", "why relu/output")[1]
    trail = re.findall(r"^  from +([^\s\[]+)", text, re.MULTILINE)
    assert re.fullmatch(r"fc1/(weight|bias)", trail[-1])
    assert trail[-3:-1] == [trail[-1] + "@before", trail[-1] + "@after"]
    assert "back to step 2" in flat(text)
    assert "it starts here" in text


def test_worst_lists_the_elements_in_the_order_of_their_gaps(fresh):
    fresh.record("run", "--fault", "dropped-gradient,layer=fc2.input_quant")
    text = fresh("run", "worst 4", "save x.npy")[1]
    gaps = np.abs(np.load(fresh.folder / "x.eager.npy") - np.load(fresh.folder / "x.static.npy"))
    listed = [(int(i), int(j)) for i, j in re.findall(r"^  \[(\d+), (\d+)\]", text, re.MULTILINE)]
    assert [gaps[each] for each in listed] == sorted(gaps.ravel(), reverse=True)[:4]


def test_without_the_data_the_diverging_step_works_whole_and_others_say_what_to_record(fresh):
    fresh.record("run", "--fault", "fixed-moving-rate,step=3")
    commands = ["why", "list", "hist", "history", "set static rate = 0.95", "finish", "next 3"]
    with_data = fresh("run", *commands)
    (fresh.folder / "x.npy").unlink()
    (fresh.folder / "model.toml").unlink()
    assert fresh("run", *commands) == with_data
    assert "Nothing diverges" in with_data[5]

    *_, stayed, onwards = fresh("run", "goto 2", commands[4], "frame", "continue", errors=1)
    assert "--capture all" in fresh.errors
    assert place(stayed)[0] == 3
    assert "step 4 needs the run's data" in flat(onwards)
    assert "--capture all" in fresh.qparity("debug", "run", "--step", 2, code=3).stderr


def test_a_replay_that_differs_from_the_dumps_says_so(fresh):
    fresh.record("run", "--steps", 4, code=0)
    write_model(fresh.folder, seed=1)
    assert "the replay differs from the dumps" in flat(fresh("run --step 2")[0])


def test_dumps_without_calls_are_stepped_through_as_written(qparity):
    (qparity.folder / "run").mkdir()
    for side in ("reference", "candidate"):
        with h5py.File(qparity.folder / "run" / f"{side}.h5", "w", track_order=True) as dump:
            for step in range(3):
                off = side == "candidate" and step == 1
                dump[f"step_{step}/net.0/output"] = np.arange(6, dtype="f").reshape(2, 3)
                dump[f"step_{step}/net.1/output"] = np.array([1, 2 + off], "f")
    debug = Debugger(qparity)
    opening, why, back, *_ = debug("run", "why", "back", "list", "take reference", errors=2)
    assert place(opening) == (1, "net.1", "forward")
    assert row(opening, "worst [1]")[:2] == [2, 3]
    assert "hold no calls" in opening
    assert "is the first tensor of this step to diverge" in flat(why)
    assert place(back) == (1, "net.0", "forward")
    assert debug.errors.count("needs the step's calls") == 2


TYPOS = {
    "prnt": 'did you mean "print"?',
    "w": "could be",
    "print scael": 'did you mean "scale"?',
    "print input[99]": "outside an axis of size 8",
    "print input[0, 0, 0]": "too many indices",
    "print input[a]": "not an index",
    "print input[0": "ends with ]",
    "print input[3:3]": "selects nothing",
    "print fc1/weight.grad": "an eval step has no gradients",
    "step -1": "not a count",
    "goto 7": "its steps are 0 to 6",
    "goto -99999999999999999999": "go to a step's number",
    "layer fc9": "did you mean",
    "break backwrd": 'did you mean "backward"?',
    "watch clipped > lots": "a number must follow",
    "watch fc2/output": "add a condition",
    "delete 9": "no breakpoint 9",
    "set": "write set",
    "set bits = 99": "bits",
    "set fc1/out_features = 3": "fc1",
    "set optimizer/momentum = 0": "change it in the scenario",
    "set level = 1": "no engine reads",
    "set fc1/output = 1": "fused away",
    "set state = much": "not a number",
    "take": "eager or static",
    "undo": "no change",
    "save state missing/x": "cannot write",
    "source nothing.txt": "cannot read",
    'echo "open': "not closed",
    "list 9999": "give a line",
    "goto +9223372036854775807": "that far away",
}


@pytest.mark.parametrize("line", TYPOS)
def test_a_typo_gets_its_mend_and_changes_nothing(debug, line):
    opening, _, after, changes = debug("eval", line, "frame", "info changes", errors=1)
    assert TYPOS[line] in debug.errors
    assert opening.endswith(after)
    assert changes == "There are none.\n"


def test_every_example_in_help_runs_and_every_command_is_in_the_manual(debug, root):
    names = re.findall(r"^  (\S+)  ", debug("eval", "help")[1], re.MULTILINE)
    manual = (root / "docs" / "debug.md").read_text()
    assert len(names) > 25
    assert [name for name in names if not re.search(rf"`{name}[ `]", manual)] == []
    (debug.folder / "checks.txt").write_text("frame\n")
    lenet = f"{root}/fixtures/scenarios/lenet.toml --steps 45 --layer fc1.input_quant"
    helps = debug("eval", *(f"help {name}" for name in names))[1:]
    tables = "\n".join(each.split("\n\n")[1] for each in helps)
    examples = re.findall(r"^  (\S.*?)  ", tables, re.MULTILINE)
    assert len(examples) >= len(names)
    # These would run on for long, or end the session.
    others = ("goto 900", "goto divergence", "continue", "reverse-continue", "quit")
    script = [
        line for each in examples if each not in others for line in ("goto 1 fc1.input_quant", each)
    ]
    debug(lenet, *script[: script.index("take eager fc1")], *script[script.index("undo all") :])


def test_commands_come_from_files_and_a_pipe_gets_no_prompt_or_colour(debug):
    (debug.folder / "outer.txt").write_text("# a comment\necho one\n\nsource inner.txt\r\n")
    (debug.folder / "inner.txt").write_text("echo two # and a remark", encoding="utf-8-sig")
    done = debug.qparity("debug", "eval", "-x", "outer.txt", input="echo 3\nquit\necho 4\n", code=0)
    assert done.stdout.endswith("one\ntwo\n3\n")
    assert done.stderr == ""
    assert "\x1b" not in done.stdout
    assert "(qparity)" not in done.stdout


def test_a_script_that_sources_itself_ends_at_the_limit(debug):
    (debug.folder / "loop.txt").write_text("echo down\n" + "source loop.txt\n" * 4 + "echo up\n")
    _, looped, after = debug("eval", "source loop.txt", "echo after", errors=1)
    assert (looped, after) == ("down\n" * 16, "after\n")
    assert "loop.txt reads itself" in debug.errors
    assert debug.qparity("debug", "eval", "-x", "loop.txt", code=2).stdout.count("down\n") == 16


@pytest.mark.parametrize("way", ["-x", "source", "pipe"])
@pytest.mark.parametrize(
    ("script", "said"),
    [
        ("echo one\n".encode("utf-16"), ":1: this is UTF-16"),
        ("\necho one\n".encode("utf-16"), ":1: this is UTF-16"),
        ("# one\n".encode("utf-16-be"), ":1: this is UTF-16"),
        (b"# a comment\recho one\r", ":1: a line ends with CR alone"),
        (b"echo one\r\nehco two\r\nquit\r\n", ':2: unknown command "ehco"'),
    ],
    ids=["UTF-16", "UTF-16, blank line", "UTF-16 without a mark", "CR", "typo"],
)
def test_a_script_that_fails_is_exit_2_with_its_line(debug, way, script, said):
    (debug.folder / "bad.txt").write_bytes(script)
    done = subprocess.run(
        [debug.qparity.binary, "debug", "eval", *(["-x", "bad.txt"] if way == "-x" else [])],
        input={"-x": b"", "source": b"source bad.txt\n", "pipe": script}[way],
        cwd=debug.folder,
        capture_output=True,
        check=False,
    )
    errors = " ".join(done.stderr.decode().split())
    assert (done.returncode, errors.count("error:")) == (2, 1)
    assert ("<stdin>" if way == "pipe" else "bad.txt") + said in errors


def test_output_keeps_to_a_narrow_terminal(debug):
    texts = debug("eval", "help", "help watch", "hist", "why", "list", "s 5", env={"COLUMNS": "60"})
    assert max(len(line) for line in "".join(texts).splitlines()) <= 60


def test_what_cannot_be_opened_is_bad_input(debug):
    (debug.folder / "half").mkdir()
    shutil.copy(debug.folder / "eval" / "eager.h5", debug.folder / "half")
    for words, mend in {
        "half": "two dumps",
        "eval/eager.h5": "name the folder",
        "absent": "no such file",
        "eval --layer fc11": 'did you mean "fc1"?',
        "eval --step 7": "its steps are 0 to 6",
        "eval -x absent.txt": "cannot read",
    }.items():
        assert mend in debug.qparity("debug", *words.split(), code=2).stderr
