"""Records that Arrow has stored: a Parquet file's, or those of the `datasets` library.

Arrow gives all the objects of a column the same keys and fills the gaps with null, which would show in a prompt as
arguments and parameters that a tool never had. The library also keeps classes as numbers, and their names apart.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from einloom._errors import DataError
from einloom._formats.bounded_json import MAX_NESTING, loads
from einloom._training.data.raw import RawRecord

_ROWS_AT_ONCE = 256
_BUFFER = 1 << 20  # bytes; without one, a column of a whole row group is read at once


def parquet_records(path: Path) -> Iterator[RawRecord]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise DataError(f'{path} needs einloom\'s parquet extra: pip install "einloom[parquet]" ({error})') from None
    try:
        with path.open("rb") as file:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=_BUFFER, pre_buffer=False)
            names, features = table.schema_arrow.names, _stored_features(table.schema_arrow.metadata)
            if len(set(names)) < len(names):
                raise DataError(f"{path} has two columns of one name; rename or remove one")
            rows = (row for batch in table.iter_batches(_ROWS_AT_ONCE, use_threads=False) for row in batch.to_pylist())
            for index, row in enumerate(rows):
                yield RawRecord(f"{path}[{index}]", row, restored(row, features, has_json_text=True))
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise DataError(f"cannot read {path} as Parquet: {getattr(error, 'strerror', None) or error!s:.200}") from None


def features_of(dataset: object) -> dict[str, Any] | None:
    """What the library says of each column, in the form that it also writes into Parquet files."""
    features = getattr(dataset, "features", None)
    return features.to_dict() if isinstance(features, dict) and hasattr(features, "to_dict") else None


def restored(row: Mapping[Any, Any], features: Mapping[str, Any], has_json_text: bool = False) -> dict[Any, Any]:
    def restore(value: Any, feature: Any, depth: int) -> Any:
        feature = feature[0] if isinstance(feature, list) and feature else feature
        described = feature if isinstance(feature, dict) else {}
        kind = described.get("_type")
        if kind == "ClassLabel":
            return _class_name(value, described.get("names"))
        if kind == "Json":
            return _from_json(value) if has_json_text else value
        if depth > MAX_NESTING:
            return value
        if isinstance(value, list):
            inner = described.get("feature") if isinstance(kind, str) else described
            return [restore(item, inner, depth + 1) for item in value]
        if isinstance(value, dict):
            # A message's own nulls have a meaning, which is read later.
            kept = ((key, item) for key, item in value.items() if item is not None or "role" in value)
            return {key: restore(item, described.get(key), depth + 1) for key, item in kept}
        return value

    return {key: restore(value, features.get(key), 0) for key, value in row.items()}


def _class_name(value: Any, names: object) -> Any:
    number = value.tolist() if hasattr(value, "tolist") else value
    if type(number) is not int or not isinstance(names, list) or number >= len(names):
        return value
    return names[number] if number >= 0 else None  # -1 stands for no label


def _from_json(value: object) -> Any:
    with suppress(ValueError):
        return loads(value) if isinstance(value, str) else value
    return value


def _stored_features(metadata: Mapping[bytes, bytes] | None) -> dict[str, Any]:
    match _from_json((metadata or {}).get(b"huggingface", b"").decode(errors="replace")):
        case {"info": {"features": dict(features)}}:
            return features
    return {}
