"""Shrinks a finding to a script that needs only the framework, for `qparity reduce`.

That takes trials in the framework, so it is done while the check has it at hand.
"""
