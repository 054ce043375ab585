"""The checkpoint as docs/formats.md describes it."""

import json

import h5py
import pytest


@pytest.fixture
def samples(root):
    return root / "fixtures/samples"


def test_a_new_checkpoint_has_the_parts_of_the_sample_and_the_page_names_them(
    qparity, root, samples
):
    qparity("run", samples / "checkpoint_v1.toml", "--steps", 4, "--checkpoint", "new.h5", code=0)
    new, sample = (qparity.json("inspect", f) for f in ("new.h5", samples / "checkpoint_v1.h5"))
    with h5py.File(qparity.folder / "new.h5") as f:
        assert f["@journal"].attrs["qparity_format"] == 1
    assert new["tensors"] == sample["tensors"]
    assert new["properties"].keys() == sample["properties"].keys()
    graph = json.loads(new["properties"]["model"])
    assert graph == json.loads(sample["properties"]["model"])
    page = (root / "docs/formats.md").read_text()
    for name in (*new["properties"], *graph, *graph["nodes"][0], *graph["variables"][0]):
        assert f"`{name}`" in page
