"""A scenario's data and weights, as NumPy and PyTorch save them."""

import json
import struct
import zipfile

import h5py
import numpy as np
import pytest

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(4, 4)).astype("f4")
Y = np.array([0, 1, 2, 1])
W = RANDOM.normal(size=(3, 4)).astype("f4")
B = RANDOM.normal(size=3).astype("f4")
FC = '{ name = "fc", op = "linear", out_features = 3 }'
ARRAYS = 'input = "x.npy"\ntarget = "y.npy"'
FILE = 'weights = "w.safetensors"'
GIVEN = f'[weights]\n"fc/weight" = {W.tolist()}\n"fc/bias" = {B.tolist()}'
TIED = """{ name = "wte", op = "embedding", count = 3, size = 4 }, { op = "flatten" },
  { name = "head", op = "linear", out_features = 3, tied_to = "wte" }"""
IDS = f"input = [[2], [0], [1], [1]]\ntarget = {Y.tolist()}"


def cross_entropy(scores, labels=Y):
    scores = scores.astype("f8")
    return np.mean(np.log(np.exp(scores).sum(axis=1)) - scores[range(len(labels)), labels])


LOSS = pytest.approx(cross_entropy(X @ W.T + B), rel=1e-5)
TIED_LOSS = pytest.approx(cross_entropy(W[[2, 0, 1, 1]] @ W.T + B), rel=1e-5)


class Project:
    def __init__(self, qparity):
        self.qparity = qparity
        self.folder = qparity.folder
        self.save(x=X, y=Y)

    def save(self, **arrays):
        for name, array in arrays.items():
            np.save(self.folder / name, array)

    def weights(self, tensors):
        header, body = {}, b""
        for name, array in tensors.items():
            dtype = f"{array.dtype.kind.upper()}{8 * array.itemsize}".replace("B8", "BOOL")
            span = [len(body), len(body) + array.nbytes]
            header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": span}
            body += array.tobytes()
        text = json.dumps(header).encode()
        (self.folder / "w.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + body)

    def write(self, rest="", layers=FC, data=ARRAYS):
        text = f"[data]\n{data}\n[schedule]\nsteps = 1\n[model]\nlayers = [{layers}]\n{rest}"
        (self.folder / "s.toml").write_text(text)
        return "s.toml"

    def loss(self, *parts, **named):
        self.qparity("run", self.write(*parts, **named), "--out", "out", code=0)
        with h5py.File(self.folder / "out" / "eager.h5") as dump:
            return dump["loss/output"][0]

    def error(self, *parts, **named):
        return self.qparity("plan", self.write(*parts, **named), code=2).stderr

    def notes(self, *parts, **named):
        lines = self.qparity("plan", self.folder / self.write(*parts, **named), code=0).stdout
        return [line for line in lines.splitlines() if line.startswith("note: ")]


@pytest.fixture
def project(qparity):
    return Project(qparity)


@pytest.mark.parametrize("key", ["input", "target", "test_input", "test_target"])
@pytest.mark.parametrize(
    ("value", "dtype", "said"),
    [(np.nan, "<f4", "a NaN"), (-np.inf, ">f2", "infinite"), (1e39, "<f8", "infinite")],
)
def test_data_that_is_not_finite_is_named_with_its_example(project, key, value, dtype, said):
    bad = X.astype(dtype)
    bad[2, 1] = value
    project.save(bad=bad)
    keys = ["input", "target", "test_input", "test_target"]
    data = "\n".join(f'{each} = "{"bad" if each == key else "x"}.npy"' for each in keys)
    error = project.error('loss = "mean_squared_error"', '{ op = "relu" }', data)
    assert f"s.toml:{2 + keys.index(key)}: bad.npy: example 2 of {key} has " in error
    assert said in error and "at [1]" in error


def test_inline_and_generated_data_must_be_finite_too(project):
    error = project.error(data="input = [[1, 2], [3, nan]]\ntarget = [0, 1]")
    assert "s.toml:2: example 1 of input has a NaN at [1]" in error
    assert "finite" in project.error(data='kind = "generated"\nshape = [4]\nconstant = inf')


def test_a_nan_in_an_example_that_is_not_used_does_no_harm(project):
    project.save(x=np.vstack([X, X * np.nan]), y=np.tile(Y, 2))
    assert project.loss(GIVEN, data=ARRAYS + "\nexamples = 4") == LOSS


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_scenario_names_arrays_in_an_npz(project, save):
    arrays = {"y": Y, "x": np.asfortranarray(X), "fc/kernel:0": W, "other": np.array(["text"])}
    save(project.folder / "a:b.npz", **arrays)
    save(project.folder / "one.npz", B)
    given = '[weights]\n"fc/weight" = "a:b.npz:fc/kernel:0"\n"fc/bias" = "one.npz"'
    assert project.loss(given, data='input = "a:b.npz:x"\ntarget = "a:b.npz:y"') == LOSS


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("d.npz", 'as in "d.npz:images"; choose from images, labels'),
        ("d.npz:image", 'no array "image"; did you mean "images"?'),
        ("e.npz:images", 'no such file; did you mean "d.npz"?'),
        ("x.npy:images", "only a .npz archive"),
        ("cut_off.npz:images", "not a whole .npz archive"),
        ("changed.npz:images", "damaged"),
        ("tensor.pt", "without arrays"),
    ],
)
def test_a_wrong_npz_is_named(project, name, said):
    np.savez(project.folder / "d.npz", images=X, labels=Y)
    whole = (project.folder / "d.npz").read_bytes()
    (project.folder / "cut_off.npz").write_bytes(whole[:-30])
    (project.folder / "changed.npz").write_bytes(whole.replace(X.tobytes(), (-X).tobytes()))
    with zipfile.ZipFile(project.folder / "tensor.pt", "w") as archive:
        archive.writestr("tensor/data.pkl", "")
    error = project.error(data=ARRAYS.replace("x.npy", name))
    assert f"s.toml:2: {name}: " in error and said in error


@pytest.mark.parametrize("dtype", ["f8", "u1", "?"])
def test_one_hot_targets_are_their_labels(project, dtype):
    project.save(y=np.eye(3, dtype=dtype)[Y])
    assert project.loss(GIVEN) == LOSS


def test_one_hot_test_targets_give_numpys_accuracy(project):
    labels = (X @ W.T + B).argmax(1)
    labels[0] = (labels[0] + 1) % 3
    project.save(y=np.eye(3)[Y], held=np.eye(3)[labels])
    rest = GIVEN + "\n[optimizer]\nlearning_rate = 0"
    project.write(rest, data=ARRAYS + '\ntest_input = "x.npy"\ntest_target = "held.npy"')
    path = project.folder / "s.toml"
    path.write_text(path.read_text().replace("steps = 1", "steps = 1\ntest = true"))
    assert project.qparity.json("run", path, code=0)["accuracy"]["eager"] == 0.75


def test_a_loss_layer_of_ones_own_asks_for_argmax(project):
    project.save(y=np.eye(3)[Y])
    loss = '{ name = "loss", op = "cross_entropy", inputs = ["fc", "target"] }'
    assert "one-hot targets, save .argmax(-1)" in project.error(layers=f"{FC}, {loss}")


@pytest.mark.parametrize("row", [[0.05, 0.9, 0.05], [1, 1, 0], [0, 0, 0]])
def test_targets_that_are_not_one_hot_are_not_rounded_to_a_label(project, row):
    project.save(y=np.vstack([np.eye(3), row]))
    error = project.error()
    assert "y.npy" in error and "example 3 is not one-hot" in error and "argmax" in error


CONV = '{ name = "conv", op = "conv2d", out_channels = 2, kernel = 1 }, { op = "flatten" }, ' + FC
MOVE = '{ op = "transpose", order = [0, 3, 1, 2] }'


@pytest.mark.parametrize(
    ("shape", "layers", "noted"),
    [
        ((6, 5, 3), CONV, True),
        ((6, 5, 1), '{ op = "scale", factor = 2 }, ' + CONV, True),
        ((6, 5, 3), f"{MOVE}, {CONV}", False),
        ((6, 5, 3), '{ op = "flatten" }, ' + FC, False),
        ((3, 6, 5), CONV, False),
        ((8, 3, 3), CONV, False),
    ],
)
def test_images_with_their_channels_last_get_a_note(project, shape, layers, noted):
    project.save(x=np.ones((4, *shape)))
    notes = project.notes(layers=layers)
    assert len(notes) == noted
    for note in notes:
        assert f"layer conv takes an example of {list(shape)} as 6 channels" in note
        assert MOVE in note


def test_images_that_do_not_fit_a_kernel_get_the_note_with_the_error(project):
    project.save(x=np.ones((4, 6, 6, 1)))
    assert MOVE in project.error(layers=CONV.replace("kernel = 1", "kernel = 3"))


@pytest.mark.parametrize("names", [["head"], ["wte"], ["head", "wte"]])
@pytest.mark.parametrize("keys", ["", "partial_weights = true"])
def test_a_tied_weight_is_taken_under_any_of_its_names(project, names, keys):
    project.weights({"head.bias": B} | {f"{name}.weight": W for name in names})
    assert project.loss(f"{FILE}\n{keys}", TIED, IDS) == TIED_LOSS
    assert project.notes(f"{FILE}\n{keys}", TIED, IDS) == []


def test_the_weights_table_takes_a_tied_name_and_wins_over_the_file(project):
    project.weights({"head.bias": B, "wte.weight": -W})
    assert project.loss(f'{FILE}\n[weights]\n"head/weight" = {W.tolist()}', TIED, IDS) == TIED_LOSS


def test_two_copies_of_a_tied_weight_must_be_equal(project):
    other = W.copy()
    other[2, 3] = np.nextafter(other[2, 3], np.float32(9))
    project.weights({"head.bias": B, "head.weight": W, "wte.weight": other})
    for keys in ("", "partial_weights = true"):
        assert "head.weight and wte.weight differ" in project.error(f"{FILE}\n{keys}", TIED, IDS)
    table = '[weights]\n"wte/weight" = 1\n"head/weight" = 2'
    assert "wte/weight and head/weight differ" in project.error(table, TIED, IDS)


def test_shared_variables_are_taken_under_a_later_calls_name(project):
    layers = """{ name = "a", op = "linear", out_features = 4, quantize = { weight = "nni.bnn" } },
      { name = "norm", op = "batch_norm", mode = "eval" },
      { name = "b", shares = "a" }, { name = "again", shares = "norm", mode = "eval" }"""
    weight, (bias, gamma, beta, mean) = X.T.copy(), X[::-1] / 4
    variance = np.float32([1, 2, 3, 4])
    norm = {"weight": gamma, "bias": beta, "running_mean": mean, "running_var": variance}
    project.weights(
        {"b.weight": weight, "b.bias": bias} | {f"again.{k}": v for k, v in norm.items()}
    )
    scores = X
    for _ in range(2):
        scores = (scores @ np.sign(weight).T + bias - mean) / np.sqrt(
            variance + 1e-5
        ) * gamma + beta
    assert project.loss(FILE, layers) == pytest.approx(cross_entropy(scores), rel=1e-5)


def test_partial_weights_lists_what_was_passed_over_and_drawn(project):
    project.weights({"fc.weight": W, "old.weight": W, "old.bias": B})
    notes = [
        "w.safetensors has tensors that the model lacks, which were passed over: "
        "old.bias, old.weight",
        "w.safetensors lacks variables, which were drawn from the seed: fc.bias",
    ]
    lines = [f"note: {note}" for note in notes]
    assert project.notes(f"{FILE}\npartial_weights = true") == lines
    exported = project.qparity("export", "s.toml", "-o", "m.onnx", code=0).stdout
    assert exported.splitlines()[:2] == lines
    assert set(notes) <= set(project.qparity.json("run", "s.toml", code=0)["notes"])


@pytest.mark.parametrize(
    "spelling",
    ["module.fc.", "_orig_mod.module.fc.", "base_model.model.fc.", "fc._orig_mod.", "fc.fc."],
)
def test_a_wrappers_prefix_is_dropped(project, spelling):
    project.weights({f"{spelling}weight": W, f"{spelling}bias": B})
    assert project.loss(FILE) == LOSS


def test_a_prefix_stays_if_the_model_has_it_or_only_some_names_do(project):
    project.weights({"module.fc.weight": W, "module.fc.bias": B})
    assert project.loss(FILE, FC.replace("fc", "module.fc")) == LOSS
    project.weights({"student.fc.weight": W, "teacher.fc.bias": B})
    assert "that the model lacks" in project.error(f"{FILE}\npartial_weights = true")


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32"])
def test_integers_are_refused_for_a_float_parameter(project, dtype):
    levels = np.arange(12, dtype=dtype).reshape(3, 4)
    project.weights({"fc.weight": levels, "fc.bias": B})
    for keys in ("", "partial_weights = true"):
        assert f"w.safetensors: fc.weight is stored as {dtype}" in project.error(f"{FILE}\n{keys}")
    project.save(w=levels)
    assert f"w.npy: fc/weight is stored as {dtype}" in project.error(
        '[weights]\n"fc/weight" = "w.npy"'
    )


def test_a_frozen_mask_may_be_stored_as_booleans(project):
    mask = np.array([True, False, True])
    layers = f"""{FC}, {{ name = "mask", op = "parameter", shape = [3], trainable = false }},
      {{ op = "multiply", inputs = ["fc", "mask"] }}"""
    project.weights({"fc.weight": W, "fc.bias": B, "mask": mask})
    assert project.loss(FILE, layers) == pytest.approx(
        cross_entropy((X @ W.T + B) * mask), rel=1e-5
    )


def test_a_stored_nan_is_named(project):
    project.weights({"fc.weight": W, "fc.bias": np.float32([0, np.nan, 0])})
    assert "w.safetensors: fc.bias has a NaN at [1]" in project.error(FILE)


def test_a_dump_keeps_the_paths_of_an_extended_scenario_relative(project):
    project.write(GIVEN)
    (project.folder / "a" / "b").mkdir(parents=True)
    (project.folder / "a" / "s.toml").write_text('extends = "../s.toml"')
    (project.folder / "a" / "b" / "s.toml").write_text('extends = "../s.toml"')
    project.qparity("run", project.folder / "a/b/s.toml", "--out", "out", code=0)
    assert b'input = "x.npy"' in (project.folder / "out" / "eager.h5").read_bytes()
