"""Sizes past which input is refused. docs/data.md lists them."""

MAX_FILE_BYTES = 2**31
"""One file, on disk or unpacked."""

MAX_ROWS = 10_000_000
"""One file, or the synthetic cohort. In a text file, every line counts."""

MAX_TEXT_CHARACTERS = 1_000_000

MAX_LINE_CHARACTERS = 10_000_000
"""One line of a CSV or TSV file."""


def too_large(limit: str = f"{MAX_FILE_BYTES // 2**30} GiB") -> str:
    """The message for a file that is past `limit`."""
    return f"the file holds more than {limit}, which is the limit. Split it or use a part of it."
