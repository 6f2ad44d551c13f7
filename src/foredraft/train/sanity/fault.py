"""What the checks return when hidden states are wrong."""

from typing import NamedTuple


class Fault(NamedTuple):
    """One way in which hidden states differ from what they claim to be."""

    name: str  # for programs: the report's "fault" field
    message: str  # for people: what is wrong, and how to mend it
