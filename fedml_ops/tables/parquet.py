"""Apache Parquet."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from fedml_ops.tables.grid import locate
from fedml_ops.tables.source import MAX_FILE_BYTES, MAX_ROWS, Row, Source, too_large


def read_parquet(source: Source) -> Iterator[Row]:
    try:
        for number, values in enumerate(_values(source), start=1):
            wanted = len(source.columns)
            yield source.typed_row(number, values[:wanted], values[wanted:])
    except (pa.ArrowException, UnicodeDecodeError) as error:
        raise source.error("this Parquet file is damaged. Export it again.") from error


def _values(source: Source) -> Iterator[tuple[object, ...]]:
    """The wanted values of each row. Other columns are unpacked only for whole rows."""
    with pq.ParquetFile(source.path) as file:
        if file.metadata.num_rows > MAX_ROWS:
            raise source.error(too_large(f"{MAX_ROWS:,} rows"))
        header = file.schema_arrow.names
        names = [header[position] for position in locate(source, header)]
        source.header = header if source.whole_rows else []
        names += source.header
        unpacked = 0
        for batch in file.iter_batches(batch_size=1024, columns=list(dict.fromkeys(names))):
            columns = [_plain(batch.column(name)) for name in names]
            unpacked += sum(column.nbytes for column in columns)
            if unpacked > MAX_FILE_BYTES:
                raise source.error(too_large())
            yield from zip(*map(_scalars, columns), strict=True)


def _scalars(column: pa.Array) -> list[object]:
    """Floats keep their width, which tells whether a whole number among them is exact."""
    if pa.types.is_floating(column.type):
        return list(column.to_numpy(zero_copy_only=False))
    return column.to_pylist()


def _plain(column: pa.Array) -> pa.Array:
    """Categories as their values, and strings that an older writer left as bytes as strings."""
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    return column.cast(pa.string()) if pa.types.is_binary(column.type) else column
