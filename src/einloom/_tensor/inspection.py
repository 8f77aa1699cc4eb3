"""What the array API standard lets a program ask about the library."""

from __future__ import annotations

from itertools import count, takewhile
from typing import Any

from einloom._backends.registry import find_device
from einloom._errors import DeviceError
from einloom._ir.builder import tracing
from einloom._storage.dtypes import ALL, FLOAT32, HALVES, INT64, DType
from einloom._tensor.datatypes import isdtype

API_VERSIONS = "2021.12", "2022.12", "2023.12", "2024.12", "2025.12"
_MOST_AXES = 64  # NumPy's limit


class NamespaceInfo:
    def capabilities(self) -> dict[str, Any]:
        """Inside a transform, no shape may depend on the data."""
        return {"boolean indexing": not tracing(), "data-dependent shapes": not tracing(), "max dimensions": _MOST_AXES}

    def default_device(self) -> str:
        return "cpu"

    def devices(self) -> tuple[str, ...]:
        """It opens each accelerator, to see that it works."""
        gpus = takewhile(_opens, (f"cuda:{number}" for number in count()))
        return ("cpu", *gpus, *filter(_opens, ["mlx"]))

    def default_dtypes(self, *, device: str | None = None) -> dict[str, DType]:
        find_device(device)
        return {"real floating": FLOAT32, "integral": INT64, "indexing": INT64}

    def dtypes(self, *, device: str | None = None, kind: Any = None) -> dict[str, DType]:
        """Those of the standard, which has no 16-bit floats, that the device itself computes in."""
        left_out = HALVES.union(getattr(find_device(device), "lacking", ()))
        return {dtype.name: dtype for dtype in ALL if dtype not in left_out and (kind is None or isdtype(dtype, kind))}


def __array_namespace_info__() -> NamespaceInfo:
    return NamespaceInfo()


def _opens(device: str) -> bool:
    try:
        find_device(device)
    except DeviceError:
        return False
    return True
