"""Judges two eager programs by the calls that they make; see docs/verdicts.md."""
