"""Parquet files: their columns of single values as a table, and their lists as arrays."""

from typing import Any

import numpy as np

from workbench.formats.contents import TEXT, Contents, Source, optional_library, unused_name
from workbench.formats.limits import (
    MAX_CELLS,
    MAX_IN_MEMORY_BYTES,
    MAX_NAMES,
    require_at_most,
    require_unpackable,
)
from workbench.formats.readers.table_files import from_table
from workbench.formats.stored import Array, in_memory
from workbench.formats.tables.reader import RawTable, numbers_in


def read_parquet(source: Source) -> Contents | None:
    if (columns := _columns(source)) is None:
        return None
    table = _table({name: column for name, column in columns.items() if not _is_list(column)})
    contents = Contents("Parquet", unread=dict.fromkeys(table.header or (), TEXT))
    if table.numbers.present.any() or (not table.numbers.unreadable.any() and table.header):
        contents = from_table("Parquet", source.path.stem, table)
    for name, column in columns.items():
        if not _is_list(column):
            continue
        if (values := _list_values(column)) is None:
            contents.unread[name] = "lists of something other than numbers"
        else:
            key = unused_name(name if values.ndim > 1 else f"{name} (joined)", contents.arrays)
            contents.arrays[key] = in_memory(values, from_text=True)
    return contents


def parquet_table(source: Source) -> RawTable | None:
    """Returns the file as one table, with a column for each place in a list: `probs[0]`, …"""
    if (columns := _columns(source)) is None:
        return None
    spread = {}
    for name, column in columns.items():
        if not _is_list(column):
            spread[name] = column
        elif (values := _list_values(column)) is not None and values.ndim == 2:
            require_at_most(values.shape[1], MAX_NAMES, f"{name} has {{}} columns")
            spread |= {f"{name}[{at}]": _arrow().array(row) for at, row in enumerate(values.T)}
    return _table(spread)


def _arrow() -> Any:
    return optional_library("pyarrow", "Parquet")


def _columns(source: Source) -> dict[str, Any] | None:
    """Returns the columns by name. The fields of a structure are columns too, as `info/loss`."""
    if not source.head.startswith(b"PAR1\x15"):
        return None
    with optional_library("pyarrow.parquet", "Parquet").ParquetFile(source.path) as file:
        facts = file.metadata
        require_at_most(facts.num_columns, MAX_NAMES, "it has {} columns")
        groups = [facts.row_group(number) for number in range(facts.num_row_groups)]
        chunks = (group.column(at) for group in groups for at in range(facts.num_columns))
        cells = sum(chunk.num_values for chunk in chunks)
        size = sum(group.total_byte_size for group in groups)
        require_at_most(cells, MAX_CELLS, "it has {} cells")
        require_at_most(size, MAX_IN_MEMORY_BYTES, "it unpacks to {} bytes")
        require_unpackable(max(size, 8 * cells), source.size)
        # Text stays a dictionary, or one long cell that is repeated could fill the memory.
        texts = [column.path for column in file.schema if column.physical_type == "BYTE_ARRAY"]
    parquet = optional_library("pyarrow.parquet", "Parquet")
    with parquet.ParquetFile(source.path, read_dictionary=texts) as file:
        table = file.read()
    columns: dict[str, Any] = {}

    def add(name: str, column: Any) -> None:
        if _arrow().types.is_struct(column.type):
            for field, part in zip(column.type, column.flatten(), strict=True):
                add(f"{name}/{field.name}", part)
        elif not name.startswith("__index_level_"):  # The index that pandas gave its rows.
            columns[unused_name(name, columns)] = column

    for name, column in zip(table.column_names, table.columns, strict=True):
        add(name, column)
    return columns


def _is_list(column: Any) -> bool:
    return bool(_arrow().types.is_nested(column.type))


def _is_numeric(column: Any) -> bool:
    types = _arrow().types
    kinds = (types.is_integer, types.is_floating, types.is_boolean, types.is_decimal, types.is_null)
    return any(is_kind(column.type) for is_kind in kinds)


def _floats(column: Any) -> Array:
    """Returns a column of numbers, with NaN for null."""
    return np.asarray(column.cast("float64", safe=False).to_numpy(zero_copy_only=False))


def _table(columns: dict[str, Any]) -> RawTable:
    import pandas as pd

    frame = pd.DataFrame(
        {
            at: _floats(column) if _is_numeric(column) else column.to_pandas().astype(object)
            for at, column in enumerate(columns.values())
        }
    )
    numbers = numbers_in(frame, ",")
    for at, column in enumerate(columns.values()):
        if _is_numeric(column):  # Unlike pandas, Parquet tells a NaN from a missing value.
            numbers.present[at] = column.is_valid().to_numpy(zero_copy_only=False)
    return RawTable(list(columns), frame, numbers)


def _list_values(column: Any) -> Array | None:
    """Returns a column of lists as one array, end to end if their lengths differ."""
    compute, types = optional_library("pyarrow.compute", "Parquet"), _arrow().types
    kinds = (types.is_list, types.is_large_list, types.is_fixed_size_list)
    shape = [len(column) - column.null_count]
    while any(is_kind(column.type) for is_kind in kinds):
        lengths = compute.unique(compute.list_value_length(column).drop_null()).to_pylist()
        shape.append(lengths[0] if len(lengths) == 1 else 0)
        column = compute.list_flatten(column)
    if not _is_numeric(column):
        return None
    values = _floats(column)
    return values.reshape(shape) if np.prod(shape) == values.size else values
