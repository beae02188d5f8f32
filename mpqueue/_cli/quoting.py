"""Quotes users' text for a shell's `eval`, and escapes it for a terminal."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable

# Control characters, marks that reorder or break a line, and bytes that were not UTF-8. The set is spelled
# out because quoted arguments are a job's ID, which must not vary with Python's Unicode tables.
_UNSAFE = re.compile("[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_NAMED = {"\n": r"\n", "\r": r"\r", "\t": r"\t"}


def quote(arguments: Iterable[str]) -> str:
    """One line that bash reads back as exactly these arguments."""
    return " ".join(map(_quote_word, arguments))


def printable(text: str, keep: str = "") -> str:
    """The text with escapes in place of what a terminal would act on, other than the characters in `keep`."""
    return _UNSAFE.sub(lambda found: found[0] if found[0] in keep else _escape(found[0]), text)


def shortened(text: str, width: int = 200) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."


def _quote_word(word: str) -> str:
    if not _UNSAFE.search(word):
        return shlex.quote(word)
    return "$'" + printable(word.replace("\\", "\\\\").replace("'", "\\'")) + "'"


def _escape(character: str) -> str:
    errors = "surrogateescape" if "\udc80" <= character <= "\udcff" else "surrogatepass"
    return _NAMED.get(character) or "".join(f"\\x{byte:02x}" for byte in character.encode(errors=errors))
