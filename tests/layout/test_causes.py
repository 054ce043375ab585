"""The causes in the code, and their page in the manual."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TABLE = (ROOT / "compare/judge/verdict/cause_ids.h").read_text()
NAMES = re.findall(r"char (k\w+)\[", TABLE)


def test_the_manual_has_a_mend_for_each_cause_and_no_other():
    manual = (ROOT / "docs" / "causes.md").read_text()
    documented = re.findall(r"^\| `([a-z\d-]+)` \| .+ \| .+ \|$", manual, re.MULTILINE)
    assert sorted(documented) == sorted(re.findall(r'= "([a-z\d-]+)";', TABLE))
    assert len(documented) == len(set(documented)) > 0


def test_each_cause_has_a_hypothesis():
    code = "".join(path.read_text() for path in (ROOT / "compare").rglob("*.cc"))
    python = "".join(path.read_text() for path in (ROOT / "python").rglob("*.py"))
    names = {cause: name for name, cause in re.findall(r'char (k\w+)\[\] = "(.+)"', TABLE)}
    in_python = {
        names[each] for each in re.findall(r'(?:\.cause = |Cause\(\s*)"([a-z\d-]+)"', python)
    }
    assert set(re.findall(r"cause::(k\w+)", code)) | in_python == {*NAMES, "kAll"}


def test_a_rule_can_name_each_cause():
    assert re.findall(r"k\w+", TABLE.split("kAll = ")[1]) == NAMES
