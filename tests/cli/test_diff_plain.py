"""`diff` on files that anyone writes with h5py."""

from xml.etree import ElementTree

import h5py
import numpy as np
import pytest

GRID = np.arange(6, dtype="f4").reshape(2, 3)
NANS = np.full((2, 3), np.nan, "f4")


def notes(verdict):
    return "\n".join(verdict["notes"])


def place(verdict):
    return verdict["first"]["step"], verdict["first"]["tensor"]


def bfloat16_bits(values):
    """Rounds to nearest, with ties away from zero."""
    return ((np.asarray(values, "f4").view("u4") + 0x8000) >> 16).astype("u2")


@pytest.fixture
def diff(qparity):
    """A key with a colon is an attribute, and a dict holds create_dataset's arguments."""

    def run(a, b, *flags, code):
        for name, datasets in (("a.h5", a), ("b.h5", b)):
            with h5py.File(qparity.folder / name, "w") as file:
                for path, value in datasets.items():
                    owner, _, attribute = path.partition(":")
                    if attribute:
                        file[owner].attrs[attribute] = value
                    elif isinstance(value, dict):
                        file.create_dataset(path, **value)
                    else:
                        file[path] = value
        return qparity.json("diff", "a.h5", "b.h5", *flags, code=code)

    return run


def test_equal_files_agree_and_say_which_tolerance_held(diff):
    data = {"step_0/fc/w": GRID, "step_1/fc/w": [np.nan, np.inf, 0.0]}
    verdict = diff(data, {**data, "step_1/fc/w": [np.nan, np.inf, -0.0]}, code=0)
    assert (verdict["steps"], verdict["compared"]) == (2, 2)
    assert "default" in verdict["notes"][0]


def test_the_first_step_counts_in_numeric_order(diff):
    a = {f"iter{step}/block/fc/w": GRID for step in (2, 9, 10)}
    b = {**a, "iter9/block/fc/w": GRID + 1, "iter10/block/fc/w": GRID + 1}
    first = diff(a, b, code=1)["first"]
    assert (first["step"], first["layer"], first["tensor"]) == (9, "block/fc", "block/fc/w")
    assert (first["side"], first["cause"]) == (None, None)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ([1.0], [np.nan]),
        ([1.0], [np.inf]),
        ([np.inf], [-np.inf]),
        (GRID, GRID.T),
        (GRID, GRID.ravel()),
        (GRID, np.zeros((0, 3))),
        ("train", "eval!"),
    ],
)
def test_no_tolerance_hides(diff, a, b):
    diff({"x": a}, {"x": b}, "--rtol", 1e30, "--atol", 1e30, code=1)


@pytest.mark.parametrize("extra", ["step_0/y", "step_1/x"])
@pytest.mark.parametrize("order", [1, -1])
def test_a_missing_tensor_diverges(diff, extra, order):
    files = [{"step_0/x": GRID}, {"step_0/x": GRID, extra: GRID}][::order]
    assert "missing" in diff(*files, code=1)["first"]["detail"]


def test_nothing_in_common_is_bad_input(diff):
    assert "--map" in diff({"x": GRID}, {"y": GRID}, code=2)["error"]


def test_empty_tensors_show_nothing(diff):
    diff({"x": np.zeros(0)}, {"x": np.zeros(0)}, code=3)


@pytest.mark.parametrize(
    ("dtype", "value", "near", "far"),
    [
        ("f2", 1000, 1000.5, 1004),
        ("f4", 1000, 1000.0005, 1000.01),
        ("f8", 1e300, 1.00000001e300, 1.000001e300),
        ("i8", 2**40, 2**40, 2**40 + 1),
    ],
)
def test_each_type_has_its_tolerance(diff, dtype, value, near, far):
    for other, code in ((near, 0), (far, 1)):
        diff({"x": np.array([value], dtype)}, {"x": np.array([other], dtype)}, code=code)


def test_names_and_layouts_can_be_mapped(diff):
    a = {"net/fc/weight": GRID, "net/bn/running_mean": GRID[0]}
    b = {"fc/w_0": GRID.T, "net/bn/_mean": GRID[0]}
    flags = ["--map", "net/*/weight=*/w_0", "--map", "*/running_*=*/_*"]
    assert diff(a, b, *flags, "--transpose", "*fc/weight", code=0)["compared"] == 2
    diff(a, b, *flags, code=1)
    diff(a, {**b, "fc/w_0": GRID.reshape(3, 2)}, *flags, "--transpose", "*fc/weight", code=1)


def test_rules_reach_only_what_they_match(diff):
    a, b = {"fc/w": GRID, "fc/b": GRID}, {"fc/w": GRID + 0.01, "fc/b": GRID + 1}
    loose = ["--tolerance", "fc/w=0,0.02"]
    assert diff(a, b, *loose, code=1)["first"]["tensor"] == "fc/b"
    assert "old bug" in notes(diff(a, b, *loose, "--accept", "*/b=old bug", code=0))


def test_accepting_everything_is_no_pass(diff):
    diff({"x": GRID}, {"x": GRID + 1}, "--accept", "*=anything", code=3)


def parting(name):
    """Twelve tensors, in which the sides differ from number 2 on."""
    return [{name.format(i): GRID + side * (i >= 2) for i in range(12)} for side in (0, 1)]


@pytest.mark.parametrize(
    "name",
    ["steps/{}/fc/w", "epoch_0/step_{}/w", "step_{}", "it_{}/w", "checkpoint-{}/w", "fc/w/{}"],
)
def test_the_step_is_found_in_any_spelling(diff, name):
    verdict = diff(*parting(name), code=1)
    assert (verdict["first"]["step"], verdict["steps"]) == (2, 3)


def test_numbers_in_names_are_sorted_by_value(diff):
    verdict = diff(*parting("step_0/layers.{}/output"), code=1)
    assert place(verdict) == (0, "layers.2/output")
    assert "a.h5 keeps no order" in notes(verdict)


def test_the_order_of_writing_counts_where_it_is_kept(qparity):
    for side, name in enumerate(("a.h5", "b.h5")):
        with h5py.File(qparity.folder / name, "w", track_order=True) as file:
            file["z"], file["a"] = GRID + side, GRID + side
    verdict = qparity.json("diff", "a.h5", "b.h5", code=1)
    assert place(verdict) == (0, "z") and "order" not in notes(verdict)


def test_a_sequentials_state_is_one_step(diff):
    a = {"0/weight": GRID, "0/bias": GRID[0], "2/weight": GRID.T}
    b = {**a, "2/weight": GRID.T + 1}
    assert place(diff(a, b, code=1)) == (0, "2/weight")
    diff(a, b, "--accept", "2/*=known", code=0)
    diff(a, {"0/weight": GRID, "0/bias": GRID[0], "head": GRID.T}, "--map", "2/*=head", code=0)


@pytest.mark.parametrize("order", [1, -1])
def test_a_fault_does_not_turn_steps_into_layers(diff, order):
    a = {f"{step}/{key}": GRID for step in range(3) for key in "vw"}
    b = {key: value for key, value in a.items() if key != "1/w"}
    assert place(diff(*[a, b][::order], code=1)) == (1, "w")


def test_what_lies_beside_the_steps_comes_after_them(diff):
    a, b = parting("step_{}/w")
    latest = {"latest": h5py.SoftLink("/step_11")}
    assert place(diff(a | latest, b | latest, code=1)) == (2, "w")
    assert place(diff(a | {"lr": 0.1}, a | {"lr": 0.2}, code=1)) == (11, "/lr")
    short = {key: a[key] for key in list(a)[:5]}
    assert place(diff(a | {"lr": 0.1}, short | {"lr": 0.1}, code=1)) == (5, "w")


def test_a_step_before_the_first_is_judged_first(diff):
    a = {"step_-1/w": GRID, "step_0/w": GRID}
    assert place(diff(a, {key: GRID + 1 for key in a}, code=1)) == (-1, "w")


@pytest.mark.parametrize(
    "data",
    [
        {"w": NANS, "loss": np.nan},
        {"w": NANS, "count": 3, "lr": 0.1, "input": np.ones(99)},
        {"w": GRID, "loss": np.nan},
        {"w": GRID, "loss": np.inf},
        {"w": GRID, "train/loss": [2.0, 1.0, np.nan]},
        {"w": GRID, "w.grad": NANS, "loss": 1.0},
        {"w": GRID + np.inf, "count": 3},
        {"w": [1.0, np.nan, np.nan]},
        {"step_0/w": GRID, "step_1/w": NANS, "step_1/count": 1},
        {"step_0/w": GRID, "step_1/w": NANS, "step_2/w": GRID},
        {"step_0/cost": 1.0, "step_1/cost": np.nan, "step_1/lr": 0.1},
    ],
)
def test_a_run_that_has_gone_nan_is_inconclusive(diff, data):
    assert "NaN" in diff(data, data, code=3)["reason"]


@pytest.mark.parametrize(
    "data",
    [
        {"w": np.where(GRID == 1, np.nan, GRID)},
        {"w": GRID, "mask": np.triu(np.full((9, 9), -np.inf), 1)},
        {"w": GRID, "val_loss": np.nan, "min_val": [np.inf, np.inf]},
        {"levels": GRID.astype("i1")},
        # A loss scaler skips a step.
        {"step_0/loss": 1.0, "step_0/w.grad": NANS, "step_1/loss": 1.0, "step_1/w.grad": GRID},
    ],
)
def test_a_stray_nan_or_a_mask_is_ordinary(diff, data):
    diff(data, data, code=0)


def test_weights_that_have_overflowed_are_inconclusive(diff):
    data = {f"step_{step}/lr": 0.1 for step in range(3)}
    data |= {f"step_{step}/w": GRID + (np.inf if step else 0) for step in range(3)}
    assert "in step 1, w is NaN or infinite" in diff(data, data, code=3)["reason"]


def test_nan_hides_no_finding_and_can_be_accepted(diff):
    a = {"unused": NANS, "w": GRID}
    assert place(diff(a, {**a, "w": GRID + 1}, code=1)) == (0, "w")
    diff(a, a, "--accept", "unused=never set", code=0)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(
    ("a", "b"),
    [
        (1e-7, 8e-6),
        (1e-12, 2e-12),
        (GRID * 1e-6, GRID * 0),
        (GRID * 1e-20, GRID * -1e-20),
        ([1e-7, 1.0], [5e-6, 1.0]),
        ([0.5, 0.7, -1e9, -1e9, -1e9], [0.5, 0.701, -1e9, -1e9, -1e9]),
    ],
)
def test_small_values_are_held_to_their_own_size(diff, dtype, a, b):
    diff({"x": np.array(a, dtype)}, {"x": np.array(b, dtype)}, code=1)


@pytest.mark.parametrize("scale", [2.0**-30, 1, 2.0**20])
def test_a_sum_in_another_order_agrees_at_any_size(diff, scale):
    x, w = np.random.default_rng(0).standard_normal((2, 32, 1024), "f4")
    terms = x[:, None] * w * np.float32(scale)
    a, b = terms.sum(-1), terms.cumsum(-1)[..., -1]
    assert (np.abs(a - b) > 1e-5 * np.abs(a)).any()
    diff({"y": a}, {"y": b}, code=0)
    diff({"y": a}, {"y": b * np.float32(1.00002)}, code=1)


@pytest.mark.parametrize("kind", ["float16", "bfloat16"])
def test_a_narrow_type_is_allowed_its_rounding(diff, kind):
    def narrow(values):
        return values.astype("f2") if kind == "float16" else bfloat16_bits(values)

    def wide(values):
        return values.astype("f4") if kind == "float16" else (values.astype("u4") << 16).view("f4")

    x, w = np.random.default_rng(0).standard_normal((2, 64, 64), "f4")
    a, b = narrow(x @ w), narrow(wide(narrow(x)) @ w)
    diff({"y": a}, {"y": b}, "--bfloat16", "y", code=0)
    fault = 1.003 if kind == "float16" else 1.03
    diff({"y": a}, {"y": narrow(x @ w * fault)}, "--bfloat16", "y", code=1)


def test_a_gradient_that_cancels_is_measured_against_its_weights(diff):
    x, dy = np.random.default_rng(0).standard_normal((2, 256, 8), "f4")
    dy -= dy.mean(0)  # as a batch norm leaves it
    a = {"fc/weight.grad": dy.T @ x, "fc/bias.grad": dy.sum(0)}
    b = {**a, "fc/bias.grad": dy[::-1].copy().sum(0)}
    assert not np.allclose(a["fc/bias.grad"], b["fc/bias.grad"], rtol=0.01, atol=0)
    diff(a, b, code=0)
    diff(a, {**a, "fc/bias.grad": np.zeros(8, "f4")}, code=1)
    diff(a, {**a, "fc/bias.grad": a["fc/bias.grad"] + np.float32(0.001)}, code=1)


def test_a_float32_that_python_widened_keeps_its_tolerance(diff):
    loss = np.float32(4.7)
    diff({"loss": float(loss)}, {"loss": float(loss + 2 * np.spacing(loss))}, code=0)
    diff({"loss": float(loss)}, {"loss": float(loss + 100 * np.spacing(loss))}, code=1)
    diff({"loss": 4.7}, {"loss": 4.7 + 2 * float(np.spacing(loss))}, code=1)


@pytest.mark.parametrize(
    ("owner", "key"), [("step_0/fc/w", "fc/w"), ("step_0/fc", "fc"), ("step_0", ""), ("/", "/")]
)
def test_numeric_attributes_are_compared(diff, owner, key):
    bare = {"step_0/fc/w": GRID.astype("i1")}
    a, b = ({**bare, f"{owner}:scale": scale} for scale in (0.01, 0.02))
    first = diff(a, b, code=1)["first"]
    assert (first["tensor"], first["values"]) == (f"{key}:scale", {"a": 0.01, "b": 0.02})
    assert "missing" in diff(a, bare, code=1)["first"]["detail"]
    assert diff(a, a, code=0)["compared"] == 2
    diff(a, b, "--accept", "*:scale=known", code=0)


@pytest.mark.parametrize("flags", [("--rtol", 0.016), ("--tolerance", "w=0.016")])
@pytest.mark.parametrize("dtype", ["u2", "i2", "u4"])
def test_no_relative_tolerance_reaches_integers(diff, flags, dtype):
    a, b = ({"w": bfloat16_bits((GRID + 1) * factor).astype(dtype)} for factor in (1, 2))
    assert ("--bfloat16" in notes(diff(a, b, *flags, code=1))) == (dtype != "u4")


def test_an_absolute_tolerance_does(diff):
    diff({"levels": [3, 4]}, {"levels": [4, 4]}, "--atol", 1, code=0)


@pytest.mark.parametrize("dtype", ["u2", "i2", "V2"])
def test_bits_are_compared_as_bfloat16_on_request(diff, dtype):
    values, flags = GRID - 2.5, ("--bfloat16", "*")
    a = {"w": bfloat16_bits(values).view(dtype)}
    diff(a, {"w": (bfloat16_bits(values) + 1).view(dtype)}, *flags, code=0)
    diff(a, {"w": values}, *flags, code=0)
    first = diff(a, {"w": bfloat16_bits(2 * values).view(dtype)}, *flags, code=1)["first"]
    assert first["values"] == {"a": -2.5, "b": -5}


@pytest.mark.parametrize("seed", [np.uint64(2**64 - 2), np.int64(2**53), np.int64(1 - 2**63)])
def test_large_integers_are_compared_exactly(diff, seed):
    other = seed.dtype.type(int(seed) + 1)
    diff({"seed": other}, {"seed": other}, code=0)
    detail = diff({"seed": seed}, {"seed": other}, code=1)["first"]["detail"]
    assert detail.split() == ["a", str(seed), "b", str(other)]


@pytest.mark.parametrize("dtype", ["c8", "c16"])
def test_both_parts_of_a_complex_number_are_compared(diff, dtype):
    z = (GRID + 1j * GRID[::-1]).astype(dtype)
    diff({"z": z}, {"z": z.T}, "--transpose", "z", code=0)
    assert diff({"z": z}, {"z": z.conj()}, code=1)["first"]["element"] == [0, 2, 1]


@pytest.mark.parametrize(
    "odd",
    [
        np.zeros(2, "i4,f4"),
        np.void(b"xy"),
        h5py.SoftLink("/gone"),
        {"shape": (4,), "dtype": "f4"},
    ],
)
def test_what_is_accepted_need_not_be_readable(diff, odd):
    data = {"odd": odd, "w": GRID}
    assert "a.h5: step 0: odd: " in diff(data, data, code=2)["error"]
    assert diff(data, data, "--accept", "odd=not ours", code=0)["compared"] == 1


@pytest.mark.parametrize("options", [{}, {"chunks": (100, 3)}, {"fillvalue": -1}])
def test_rows_that_may_never_have_been_written_are_noted(qparity, options):
    with h5py.File(qparity.folder / "a.h5", "w") as file:
        file["bias"] = np.zeros(3)
        file.create_dataset("w", (100, 3), "f4", **options)[:10] = GRID[0]
    assert "/w ends in 90 rows of 100" in notes(qparity.json("diff", "a.h5", "a.h5", code=0))


@pytest.mark.parametrize(
    ("words", "named"),
    [(["missing.h5"], "missing.h5"), (["b.h5", "--map", "x"], "--map"), (["j.xml"], "not an HDF5")],
)
def test_a_failure_replaces_an_earlier_pass_in_the_junit_file(qparity, diff, words, named):
    diff({"x": GRID}, {"x": GRID}, "--junit", "j.xml", code=0)
    qparity("diff", "a.h5", *words, "--junit", "j.xml", code=2)
    suite = ElementTree.parse(qparity.folder / "j.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("errors")) == ("1", "1")
    assert named in suite.find("testcase/error").text
