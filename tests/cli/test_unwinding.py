"""An exception, such as that for running out of memory, must be able to leave every function."""

import re
import subprocess
from collections import Counter


def test_no_two_unwind_entries_start_at_one_address(qparity):
    """The unwinder searches them by address, and aborts if it lands on one that is empty."""
    frames = subprocess.check_output(["readelf", "--debug-dump=frames", qparity.binary], text=True)
    starts = Counter(re.findall(r"FDE cie=\w+ pc=(\w+)", frames))
    assert len(starts) > 1000
    assert [address for address, count in starts.items() if count > 1] == []
