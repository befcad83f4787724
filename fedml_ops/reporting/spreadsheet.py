"""Tables as CSV files in which text stays text."""

import csv
import io
import re
from collections.abc import Mapping, Sequence

_FORMULA = re.compile(r"[\t\r]|\s*[=+@-](?![\d.]+$)")


def csv_bytes(rows: Sequence[Mapping[str, object]], columns: Sequence[str] = ()) -> bytes:
    """UTF-8. Text that a spreadsheet would take for a formula gets an apostrophe in front."""
    columns = columns or list(dict.fromkeys(column for row in rows for column in row))
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(map(as_text, columns))
    writer.writerows([as_text(row.get(column)) for column in columns] for row in rows)
    return buffer.getvalue().encode()


def as_text(value: object) -> object:
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value
