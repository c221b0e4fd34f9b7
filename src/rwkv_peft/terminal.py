"""Text from data, models and file names, made safe to show."""

import re

# C0 and C1 controls but tab and newline, the overrides of text direction, and lone surrogates.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """`text` with each control code spelled out, so that a terminal shows it and does not obey it.

    Characters are replaced one by one, so a stream can be passed through in pieces.
    """
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode("ascii"), text)
