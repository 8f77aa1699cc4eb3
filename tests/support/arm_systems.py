"""Stand-ins for the system libraries of ARM machines, so that einloom's own detection can be run against them."""

import ctypes
from types import SimpleNamespace
from unittest import mock

from einloom._backends.cpu import target

LINUX, MACOS, WINDOWS = "aarch64-unknown-linux-gnu", "arm64-apple-darwin24.1.0", "aarch64-pc-windows-msvc"


def linux(auxiliary_vector):
    getauxval = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(lambda entry: auxiliary_vector.get(entry, 0))
    return LINUX, {None: SimpleNamespace(getauxval=getauxval)}


def macos(sysctls):
    pointers = ctypes.POINTER(ctypes.c_int), ctypes.POINTER(ctypes.c_size_t), ctypes.c_void_p

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, *pointers, ctypes.c_size_t)
    def sysctlbyname(name, value, size, new_value, new_size):
        if name.decode() not in sysctls or size[0] < ctypes.sizeof(ctypes.c_int) or new_value or new_size:
            return -1
        value[0] = sysctls[name.decode()]
        return 0

    return MACOS, {None: SimpleNamespace(sysctlbyname=sysctlbyname)}


def windows(numbers):
    is_present = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_uint32)(lambda number: number in numbers)
    return WINDOWS, {"kernel32": SimpleNamespace(IsProcessorFeaturePresent=is_present)}


def detect(system, cpu, requested=""):
    """The target on that system, where LLVM calls the core `cpu` and EINLOOM_CPU is `requested`."""
    triple, libraries = system
    with (
        mock.patch.object(ctypes, "CDLL", libraries.__getitem__),
        mock.patch.multiple(target.llvm, get_process_triple=lambda: triple, get_host_cpu_name=lambda: cpu),
    ):
        return target._target.__wrapped__(requested)
