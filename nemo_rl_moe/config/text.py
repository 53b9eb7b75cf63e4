"""Decode a text file however an editor saved it."""

import codecs

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # starts with UTF-16's mark, so it comes first
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


def wide_or_marked_encoding(head: bytes) -> str | None:
    """The encoding that a file's first bytes prove, if they prove one."""
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    even, odd = head[0:512:2].count(0), head[1:512:2].count(0)
    if max(even, odd) > len(head[:512]) / 4:
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def decode(raw: bytes) -> str:
    """Decode UTF-8, UTF-16, UTF-32 or else Windows-1252, and make the newlines uniform.

    Raises UnicodeDecodeError.
    """
    if encoding := wide_or_marked_encoding(raw):
        text = raw.decode(encoding)
    else:
        try:
            text = raw.decode("utf-8")
        except UnicodeDecodeError:
            text = raw.decode("cp1252")
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")
