"""The threat model of the common corruptions."""

from harness import Corruptions


def corruption() -> Corruptions:
    """The mean over corruptions, at each of five severities."""
    return Corruptions()
