"""Writes a table that comes a block at a time, so that it need never be whole in memory."""

from collections.abc import Iterable
from typing import Any

from graphmill.io.output import File, check_table_file, csv_blocks, writing


def write_blocks(path: File, schema: Any, blocks: Iterable[Any], verbatim: bool = False) -> int:
    """`write_table` for Arrow record batches. Returns the number of rows.

    `verbatim` keeps text that a spreadsheet would run as it is, for a file that must read back.
    """
    import pyarrow as pa
    from pyarrow import csv, parquet

    suffix, rows = check_table_file(path), 0
    delimiter = "\t" if suffix == ".tsv" else ","
    with writing(path) as file:
        if suffix == ".parquet" or verbatim:
            options = csv.WriteOptions(delimiter=delimiter)
            with (
                parquet.ParquetWriter(file, schema)
                if suffix == ".parquet"
                else csv.CSVWriter(file, schema, write_options=options)
            ) as writer:
                for block in blocks:
                    writer.write_batch(block)
                    rows += len(block)
            return rows
        no_rows = pa.Table.from_batches([], schema)
        file.write(header := b"".join(csv_blocks(no_rows, delimiter)))
        for block in blocks:
            for number, lines in enumerate(csv_blocks(pa.Table.from_batches([block]), delimiter)):
                file.write(lines if number else lines[len(header) :])
            rows += len(block)
    return rows
