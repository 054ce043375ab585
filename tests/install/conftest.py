import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def root():
    return Path(__file__).resolve().parents[2]


@pytest.fixture(scope="session")
def build(root):
    return Path(os.environ.get("QPARITY", root / "build" / "qparity")).resolve().parent
