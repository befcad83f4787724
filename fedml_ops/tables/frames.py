"""A pandas DataFrame or a Hugging Face Dataset. Its rows are counted from 1."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from fedml_ops.tables.grid import locate
from fedml_ops.tables.source import MAX_ROWS, Row, Source, too_large


def read_frame(source: Source) -> Iterator[Row]:
    table = source.table
    if len(table) > MAX_ROWS:
        raise source.error(too_large(f"{MAX_ROWS:,} rows"))
    source.form.append("DataFrame" if isinstance(table, pd.DataFrame) else "Dataset")
    frame = as_frame(table)
    if source.label and not isinstance(table, pd.DataFrame):
        _name_classes(frame, table.features, source)
    width, named = frame.shape[1], [name for name in frame.index.names if name is not None]
    header = [str(name) for name in (*frame.columns, *(n for n in named if n not in frame))]
    source.header = header[:width] if source.whole_rows else []

    def values(position: int) -> list[Any]:
        """A named index, such as the patient's id, serves as a column."""
        is_column = position < width
        column = frame.iloc[:, position] if is_column else frame.index.to_frame()[header[position]]
        return _scalars(column)

    wanted = locate(source, header)
    columns = map(values, (*wanted, *range(len(source.header))))
    for number, row in enumerate(zip(*columns, strict=True), start=1):
        yield source.typed_row(number, row[: len(wanted)], row[len(wanted) :])


def _scalars(column: pd.Series) -> list[Any]:
    """Floats keep their width, which tells whether a whole number among them is exact."""
    if pd.api.types.is_float_dtype(getattr(column.dtype, "categories", column)):
        return list(column.to_numpy())
    return column.astype(object).where(column.notna(), None).tolist()


def as_frame(table: Any) -> pd.DataFrame:
    return table if isinstance(table, pd.DataFrame) else table.to_pandas()


def _name_classes(frame: pd.DataFrame, features: Any, source: Source) -> None:
    """A Dataset keeps classes as numbers. They become names, unless the labels are the numbers."""
    for column, feature in features.items():
        names = getattr(getattr(feature, "feature", feature), "names", ())
        if names and (not source.labels or any(map(source.is_label, names))):
            frame[column] = frame[column].map(partial(_named, dict(enumerate(names))))


def _named(names: dict[int, str], cell: Any) -> Any:
    return [names.get(n, n) for n in cell] if isinstance(cell, np.ndarray) else names.get(cell)
