"""Prints the answers that run.py stored, as Markdown. Every tool is counted by the same rules.

Found        An alarm on a fault, if the tool passes that fault's clean twin.
Dormant      A planted fault that changes no number on its batches, as a rule for exact ties does.
             A public bug that changes none is left out: it does not reproduce.
Layer        Of the finds. Right is the fault's module, one inside it, or the one right around it
             unless that is the model.
Cause        Of the finds whose true cause is on record, as it is for planted faults.
Cannot take  The tool is not made for the case, or fails on it. No other column has these.
"""

import argparse
import json
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

Record = dict[str, Any]
Key = tuple[str, str]
PLAIN = "no tool"
HEADINGS = [
    *("Tool", "Faults found", "Dormant faults found", "Layer: right, wrong, none"),
    "Cause: right, wrong, none",
    *("False alarms: twins", "False alarms: harmless", "Inconclusive", "Cannot take"),
]


def load(folder: Path) -> tuple[dict[Key, Record], dict[str, dict[Key, Record]]]:
    """The cases, and the answers of each setting. A later run of a case replaces an earlier one."""
    cases: dict[Key, Record] = {}
    answers: dict[str, dict[Key, Record]] = defaultdict(dict)
    for path in sorted(folder.glob("*.jsonl"), key=lambda path: (path.stem != "qparity", path)):
        records = map(json.loads, path.read_text().splitlines())
        for key, record in {(each["group"], each["name"]): each for each in records}.items():
            cases[key] = record
            for setting, answer in record["answers"].items():
                if answer["verdict"] != "cannot take":
                    answers[setting][key] = answer
    return cases, answers


def is_dormant(case: Record, plain: dict[Key, Record]) -> bool:
    own, twins = (float(plain[case["group"], case[name]]["detail"]) for name in ("name", "twin"))
    # A planted fault has its twin's reference and batches. A public bug's twin may have others.
    return own == twins if case["cause"] else own <= 2 * twins


def grade_layer(named: str | None, true: str) -> str:
    if not named:
        return "right" if named == true else "no"
    near = f"{named}.".startswith(f"{true}.") or named == true.rpartition(".")[0]
    return "right" if near else "wrong"


def grade_cause(named: str | None, true: str) -> str:
    return "no" if not named else "right" if named == true else "wrong"


def marks(case: Record, answers: dict[Key, Record]) -> list[str]:
    if not (answer := answers.get((case["group"], case["name"]))):
        return ["cannot take"]
    kind = case["kind"]
    if answer["verdict"] == "inconclusive":
        return [kind, "inconclusive"]
    alarm = answer["verdict"] == "diverge"
    if kind in ("twin", "harmless"):
        return [kind, f"{kind} alarm"] if alarm else [kind]
    if not alarm:
        return [kind, "missed"]
    if answers.get((case["group"], case["twin"]), {}).get("verdict") == "diverge":
        return [kind, "alarm as on its twin"]
    found = [kind, f"{kind} found", f"{grade_layer(answer['layer'], case['layer'])} layer"]
    if case["cause"]:
        found.append(f"{grade_cause(answer['cause'], case['cause'])} cause")
    return found


def print_row(cells: Iterable[object]) -> None:
    print("|", " | ".join(map(str, cells)), "|")


def share(part: int, whole: int) -> str:
    return f"{part} of {whole}" if whole else "-"


def print_counts(cases: list[Record], answers: dict[str, dict[Key, Record]]) -> None:
    print_row(HEADINGS)
    print_row(["---"] * len(HEADINGS))
    for setting, own in answers.items():
        n = Counter(mark for case in cases for mark in marks(case, own))
        if n["cannot take"] == len(cases):
            continue
        found = [share(n[f"{kind} found"], n[kind]) for kind in ("fault", "dormant")]
        named = [
            ", ".join(str(n[f"{grade} {what}"]) for grade in ("right", "wrong", "no"))
            for what in ("layer", "cause")
        ]
        alarms = [share(n[f"{kind} alarm"], n[kind]) for kind in ("twin", "harmless")]
        print_row([setting, *found, *named, *alarms, n["inconclusive"], n["cannot take"]])


def print_cases(cases: list[Record], answers: dict[str, dict[Key, Record]]) -> None:
    print_row(["Case", "Kind", *answers])
    print_row(["---"] * (2 + len(answers)))
    for case in cases:
        cells = (", ".join(marks(case, own)[1:]) or marks(case, own)[0] for own in answers.values())
        print_row([case["name"], case["kind"], *cells])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--each", action="store_true", help="a row for each case")
    options = parser.parse_args()

    cases, answers = load(options.folder)
    plain = answers.pop(PLAIN, {})
    if cases.keys() - plain.keys() or not cases:
        parser.error("run.py no_tool has not been through every case")
    for case in list(cases.values()):
        if case["kind"] == "fault" and is_dormant(case, plain):
            case["kind"] = "dormant"
            if case["cause"] is None:  # It was not planted.
                print(f"Left out, as it does not reproduce: {case['name']}\n")
                del cases[case["group"], case["name"]], cases[case["group"], case["twin"]]
    groups: dict[str, list[Record]] = defaultdict(list)
    for case in cases.values():
        groups[case["group"]].append(case)
    if len(groups) > 1 and not options.each:
        groups["All"] = list(cases.values())
    for group, members in groups.items():
        print(f"### {group}\n")
        (print_cases if options.each else print_counts)(members, answers)
        print()


if __name__ == "__main__":
    main()
