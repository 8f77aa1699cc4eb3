"""Asking the operating system which of AArch64's optional instructions a program may use.

LLVM reports none of those that the products need, and on macOS nothing at all. A CPU's name is no guide either: an old
kernel or a hypervisor may hide what the core has. Conversions of float16 are not optional, so they are not here.
"""

from __future__ import annotations

import ctypes
from typing import NamedTuple

_AT_HWCAP, _AT_HWCAP2 = 16, 26


class _Feature(NamedTuple):
    linux: tuple[int, int]  # an entry of the auxiliary vector, and a bit in it
    macos: str  # a sysctl under hw.optional.arm
    windows: int  # what IsProcessorFeaturePresent takes. It denies a number that is newer than itself


# By LLVM's names.
FEATURES = {
    "lse": _Feature((_AT_HWCAP, 8), "FEAT_LSE", 34),  # atomic additions, for the scheduler
    "dotprod": _Feature((_AT_HWCAP, 20), "FEAT_DotProd", 43),
    "i8mm": _Feature((_AT_HWCAP2, 13), "FEAT_I8MM", 66),
    "bf16": _Feature((_AT_HWCAP2, 14), "FEAT_BF16", 68),
}


def reported_features(triple: str) -> dict[str, bool]:
    """For the process whose triple this is. Any other system than these three gets the base architecture."""
    if "linux" in triple:
        return {name: _linux_has(*feature.linux) for name, feature in FEATURES.items()}
    if "apple" in triple:
        return {name: _macos_has(feature.macos) for name, feature in FEATURES.items()}
    if "windows" in triple:
        return {name: _windows_has(feature.windows) for name, feature in FEATURES.items()}
    return {}


def _linux_has(entry: int, bit: int) -> bool:
    getauxval = ctypes.CDLL(None).getauxval
    getauxval.argtypes, getauxval.restype = [ctypes.c_ulong], ctypes.c_ulong
    return bool(getauxval(entry) >> bit & 1)


def _macos_has(name: str) -> bool:
    sysctlbyname = ctypes.CDLL(None).sysctlbyname
    sysctlbyname.argtypes = [ctypes.c_char_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]
    value = ctypes.c_int(0)
    size = ctypes.c_size_t(ctypes.sizeof(value))
    failed = sysctlbyname(f"hw.optional.arm.{name}".encode(), ctypes.byref(value), ctypes.byref(size), None, 0)
    return not failed and value.value != 0


def _windows_has(number: int) -> bool:
    # 64-bit Windows has one calling convention, so this needs no `WinDLL`.
    return bool(ctypes.CDLL("kernel32").IsProcessorFeaturePresent(number))
