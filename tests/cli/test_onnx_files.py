"""ONNX files that no exporter writes: over a limit, against the spec, or naming other files."""

import struct

import pytest

FLOAT, INT8, FLOAT8, INT4 = 1, 3, 17, 22


def varint(number):
    number %= 2**64
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + varint(number >> 7)


def message(*fields):
    """Protobuf's encoding of (number, value) pairs. A list is a repeated field."""
    encoded = []
    for number, values in fields:
        for value in values if isinstance(values, list) else [values]:
            if isinstance(value, int):
                encoded += [varint(number << 3), varint(value)]
            else:
                data = value.encode() if isinstance(value, str) else value
                encoded += [varint(number << 3 | 2), varint(len(data)), data]
    return b"".join(encoded)


def tensor(name, dims, *fields, kind=FLOAT):
    return message((8, name), (1, dims), (2, kind), *fields)


def ones(name, dims=(2,), count=2):
    return tensor(name, list(dims), (9, struct.pack("<f", 1) * count))


def external(name, dims, location):
    return tensor(name, dims, (13, message((1, "location"), (2, location))), (14, 1))


def attribute(name, value):
    field, kind = {int: (3, 2), str: (4, 3), list: (8, 7)}[type(value)]
    return message((1, name), (field, value), (20, kind))


def node(op, inputs, outputs="y", *more, **attributes):
    listed = [attribute(*each) for each in attributes.items()] + list(more)
    return message((1, inputs.split()), (2, outputs.split()), (4, op), (5, listed))


def model(nodes, tensors=(), opset=13, more=()):
    """Takes x, of [batch, 2, 1, 1], and gives y."""
    shape = message((1, [message((1, size)) for size in (1, 2, 1, 1)]))
    x = message((1, "x"), (2, message((1, message((1, FLOAT), (2, shape))))))
    graph = message((1, nodes), (5, list(tensors)), (11, x), (12, message((1, "y"))), *more)
    return message((1, 7), (7, graph), (8, message((2, opset))))


@pytest.fixture
def plan(qparity):
    (qparity.folder / "model").mkdir()
    (qparity.folder / "s.toml").write_text(
        "[model]\nonnx = 'model/m.onnx'\nloss = 'mean_squared_error'\n"
        "[data]\ninput = [[1, 2]]\nshape = [2, 1, 1]\ntarget = [[1, 2]]\n"
    )

    def run(content, code):
        if content is not None:
            (qparity.folder / "model" / "m.onnx").write_bytes(content)
        return qparity("plan", "s.toml", code=code).stderr

    return run


@pytest.fixture
def plan_with_data_at(qparity, plan):
    inside = qparity.folder / "model"
    (inside / "sub").mkdir()
    for path in (inside / "sub" / "wéight 1", qparity.folder / "outside"):
        path.write_bytes(struct.pack("<f", 2))
    (inside / "inner").symlink_to("sub/wéight 1")
    (inside / "link").symlink_to("../outside")
    (inside / "up").symlink_to("..")

    def run(location, code):
        weight = external("w", [1], location.format(folder=qparity.folder))
        return plan(model([node("Mul", "x w")], [weight]), code)

    return run


@pytest.mark.parametrize("location", ["sub/wéight 1", "./sub/wéight 1", "inner"])
def test_external_data_in_the_folder_is_read(plan_with_data_at, location):
    plan_with_data_at(location, code=0)


@pytest.mark.parametrize(
    "location",
    ["../outside", "../absent", "sub/../../outside", "{folder}/outside", "link", "up/outside", ""],
)
def test_external_data_outside_the_folder_is_refused(plan_with_data_at, location):
    assert "outside the model's folder" in plan_with_data_at(location, code=2)


@pytest.mark.parametrize("location", ["absent/../link", "absent/../up/outside", "link\0/../inner"])
def test_a_link_cannot_hide_behind_a_folder_that_is_not_there(plan_with_data_at, location):
    assert "external data" in plan_with_data_at(location, code=2)


def test_export_spares_the_external_data_of_its_model(qparity, plan):
    # Only a file that looks like an earlier export is ever at risk, so that is the data.
    plan(model([node("Relu", "x")]), code=0)
    qparity("export", "s.toml", "-o", "model/data", code=0)
    plan(model([node("Mul", "x w")], [external("w", [1], "data")]), code=0)
    assert "s.toml reads" in qparity("export", "s.toml", "-o", "model/data", code=2).stderr


RELU = node("Relu", "x")
NORM = "x w w w w"
REFUSED = {
    "axes": (model([RELU], [ones("w", [1] * 9, 1)]), "limits of 8 axes"),
    "elements": (model([RELU], [external("w", [2**16, 2**15 + 1], "w")]), "2147483648 elements"),
    "elements, before any is read": (
        model([RELU], [external(name, [2**30 + 1], "absent") for name in "ab"]),
        "2147483648 elements",
    ),
    "an opset to come": (model([RELU], opset=30), "opsets 1 to 29"),
    "levels that are floats": (
        model([node("DequantizeLinear", "q s")], [tensor("q", [], kind=FLOAT8), ones("s", [], 1)]),
        "its levels are float8e4m3fn",
    ),
    "too few packed levels": (model([RELU], [tensor("q", [3], (9, b"1"), kind=INT4)]), "1 byte,"),
    "a vector that may be a buffer": (
        model([node("Sub", "x mean")], [ones("mean", [2, 1, 1])]),
        '"mean", which Sub',
    ),
    "nodes": (model([RELU] * 100_001), "limit of 100000 nodes"),
    "a computed constant": (
        model([node("Add", "a b")], [ones("a", [4097], 4097), ones("b", [4096, 1], 4096)]),
        "would make a constant of shape [4096, 4097]",
    ),
    "a tensor stored twice": (model([RELU], [ones("w"), ones("w")]), 'tensor "w" twice'),
    "a tensor given twice": (model([RELU, node("Tanh", "x")]), 'tensor "y" twice'),
    "an attribute given twice": (
        model([node("Softmax", "x", "y", attribute("axis", 2), axis=1)]),
        'attribute "axis" twice',
    ),
    "sparse tensors": (model([RELU], more=[(15, message((1, ones("w"))))]), "sparse"),
    "a value beyond its type": (
        model([RELU], [tensor("w", [1], (5, 128), kind=INT8)]),
        "int8 cannot hold its value 128",
    ),
    "a batch norm that gives its statistics": (
        model([node("BatchNormalization", NORM, "y m v sm sv")], [ones("w")]),
        "training mode",
    ),
    "an old batch norm": (
        model([node("BatchNormalization", NORM)], [ones("w")], opset=6),
        "training mode",
    ),
    "an old dropout": (model([node("Dropout", "x")], opset=6), "training mode"),
    "pads beside VALID": (
        model([node("MaxPool", "x", kernel_shape=[3, 3], pads=[1] * 4, auto_pad="VALID")]),
        "auto_pad of VALID",
    ),
}


@pytest.mark.parametrize("case", REFUSED)
def test_refused(plan, case):
    content, words = REFUSED[case]
    assert words in plan(content, code=2)


def test_a_file_over_the_limit_is_not_read(qparity, plan):
    with open(qparity.folder / "model" / "m.onnx", "wb") as file:
        file.truncate(2**31)
    assert "over 2 GiB" in plan(None, code=2)


def test_old_ops_are_read_in_test_mode(plan):
    nodes = [node("BatchNormalization", NORM, "n", is_test=1), node("Dropout", "n", is_test=1)]
    plan(model(nodes, [ones("w")], opset=6), code=0)


def test_a_slice_may_have_any_step(plan):
    nodes = [node("Slice", "w", "s", starts=[1], ends=[2], steps=[2**63 - 1]), node("Mul", "x s")]
    plan(model(nodes, [ones("w")]), code=0)
