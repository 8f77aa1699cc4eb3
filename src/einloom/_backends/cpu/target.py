"""What the kernels need to know about a CPU. One set of kernels serves them all."""

from __future__ import annotations

import os
from functools import cache
from typing import NamedTuple

import llvmlite.binding as llvm

from einloom._backends.cpu import arm_features
from einloom._errors import DeviceError
from einloom._storage.dtypes import DType

_AVX2 = ("avx", "avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
_VNNI = (*_AVX512, "avx512vnni")
_BFLOAT16 = (*_VNNI, "avx512bf16")
_ARM_DOTS = ("lse", "dotprod")
_ARM_MATRICES = (*_ARM_DOTS, "i8mm", "bf16")
# LLVM does not tell what a name implies, and aborts on some that it does not know.
_NAMED_CPUS: dict[str, dict[str, tuple[str, ...]]] = {
    "x86_64": {
        **dict.fromkeys(["x86-64", "x86-64-v2", "core2", "nehalem", "westmere"], ()),
        **dict.fromkeys(["sandybridge", "ivybridge"], ("avx",)),
        **dict.fromkeys(["x86-64-v3", "haswell", "broadwell", "skylake"], _AVX2),
        "alderlake": (*_AVX2, "avxvnni"),
        **dict.fromkeys(["znver1", "znver2", "znver3"], _AVX2),
        **dict.fromkeys(["x86-64-v4", "skylake-avx512"], _AVX512),
        **dict.fromkeys(["cascadelake", "icelake-server"], _VNNI),
        **dict.fromkeys(["sapphirerapids", "znver4", "znver5"], _BFLOAT16),
    },
    "aarch64": {
        **dict.fromkeys(["generic", "cortex-a53", "cortex-a57", "cortex-a72"], ()),
        **dict.fromkeys(["cortex-a55", "cortex-a76", "cortex-a78", "neoverse-n1", "apple-m1"], _ARM_DOTS),
        **dict.fromkeys(["neoverse-n2", "neoverse-n3", "neoverse-v1", "neoverse-v2", "neoverse-v3"], _ARM_MATRICES),
        **dict.fromkeys(["apple-m2", "apple-m3", "apple-m4", "oryon-1"], _ARM_MATRICES),
    },
}


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str  # as LLVM takes them
    vector_bytes: int
    registers: int
    converts_float16: bool
    present: tuple[str, ...]  # the features that decide the above

    @property
    def architecture(self) -> str:
        return _architecture(self.triple)

    @property
    def is_windows(self) -> bool:
        return "windows" in self.triple

    @property
    def llvm_cpu(self) -> str:
        """An ARM core's name would let LLVM use all that it may have, such as SVE, whatever the system reports."""
        return "generic" if self.architecture == "aarch64" else self.cpu

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // max(dtype.itemsize, 4)

    @property
    def tile_rows(self) -> int:
        return 6

    @property
    def tile_vectors(self) -> int:
        """With `tile_rows` this fills three quarters of the registers with accumulators."""
        return self.registers // 8

    @property
    def integer_dot(self) -> str | None:
        """The best instruction for sums of byte products."""
        if ("avx512vnni" if self.vector_bytes == 64 else "avxvnni") in self.present and self.vector_bytes > 16:
            return "vnni"
        if "avx2" in self.present and self.vector_bytes > 16:
            return "pairs"
        return "sdot" if "dotprod" in self.present else None

    @property
    def multiplies_byte_quads(self) -> bool:
        """Whether many rows take ARM's `smmla` in place of `sdot`."""
        return "i8mm" in self.present and "dotprod" in self.present and self._gains_by_quads

    @property
    def multiplies_bfloat16_quads(self) -> bool:
        """Whether several rows take ARM's `bfmmla` in place of `bfdot`."""
        return "bf16" in self.present and self.multiplies_bfloat16 and self._gains_by_quads

    @property
    def _gains_by_quads(self) -> bool:
        """On Arm's own cores a matrix instruction does two dot products in the time of one. On these it does not."""
        return not self.cpu.startswith(("apple", "oryon"))

    @property
    def fuses_multiply_add(self) -> bool:
        return "fma" in self.present or "neon" in self.present

    @property
    def block_panel_width(self) -> int:
        """Two vectors: an integer tile needs twice the registers of a float one."""
        return 2 * self.vector_bytes // 4

    @property
    def multiplies_bfloat16(self) -> bool:
        """Not on Xeons or Apple's cores, where the instruction is slower than widening and multiplying in float32."""
        if "bf16" in self.present:
            return not self.cpu.startswith(("apple", "generic"))  # in a Mac's virtual machine the core has no name
        is_xeon = self.cpu == "cooperlake" or self.cpu.endswith("rapids")
        return "avx512bf16" in self.present and self.vector_bytes == 64 and not is_xeon

    @property
    def stretches_fetched_at_once(self) -> tuple[int, int]:
        """How many stretches of memory a core must have on the move to reach its bandwidth, and the bytes in each."""
        if self.cpu == "znver3":
            return 2, 16 << 10
        if self.cpu == "znver5":
            return 1, 8 << 10
        return 8 if self.vector_bytes == 64 and not self.cpu.startswith("znver") else 1, 4 << 10

    @property
    def cache_level_for_streams(self) -> int:
        """How far to prefetch memory that is read once. Zen 5 is quicker with L1, and Zen 4 slower."""
        return 1 if self.cpu == "znver5" else 2

    @property
    def prefetches_only_into_l1(self) -> bool:
        """Whatever level the instruction names."""
        return self.cpu in ("znver1", "znver2", "znver3")

    @property
    def l2_bytes(self) -> int:
        """What nearly every CPU with such vectors has for each core."""
        return (1024 if self.vector_bytes == 64 else 512) << 10

    def panel_width(self, dtype: DType) -> int:
        return self.tile_vectors * self.lanes(dtype)


def _architecture(triple: str) -> str:
    name = triple.split("-")[0]
    return "aarch64" if name == "arm64" else name


def describe_cpu(triple: str, cpu: str, present: tuple[str, ...], features: str = "") -> Target:
    if _architecture(triple) == "aarch64":
        used = ("neon", *[name for name in arm_features.FEATURES if name in present])
        return Target(triple, cpu, ",".join(f"+{name}" for name in used), 16, 32, True, used)
    used = tuple(name for name in (*_BFLOAT16, "avxvnni") if name in present)
    if set(_AVX512) <= set(used):
        return Target(triple, cpu, features, 64, 32, True, used)
    return Target(triple, cpu, features, 32 if "avx" in used else 16, 16, "f16c" in used, used)


def host_target() -> Target:
    """This machine, or the CPU that EINLOOM_CPU names."""
    return _target(os.environ.get("EINLOOM_CPU", ""))


def _host_features(triple: str) -> dict[str, bool]:
    if _architecture(triple) == "aarch64":
        return arm_features.reported_features(triple)
    try:
        return dict(llvm.get_host_cpu_features())
    except RuntimeError:
        return {}


@cache
def _target(requested: str) -> Target:
    triple = llvm.get_process_triple()
    found = _host_features(triple)
    present = tuple(name for name, has in found.items() if has)
    # Whatever a CPU's name promises, never use an instruction that this machine lacks.
    absent = [f"-{name}" for name, has in sorted(found.items()) if not has]
    if requested in ("", "native"):
        features = ",".join([*[f"+{name}" for name in sorted(present)], *absent])
        return describe_cpu(triple, llvm.get_host_cpu_name(), present, features)
    known = _NAMED_CPUS.get(_architecture(triple), {})
    if requested not in known:
        raise DeviceError(f"EINLOOM_CPU={requested} is not a CPU that einloom knows; use one of {', '.join(known)}")
    if missing := [name for name in known[requested] if name not in present]:
        raise DeviceError(f"EINLOOM_CPU={requested} needs {', '.join(missing)}, which this machine lacks; unset it")
    return describe_cpu(triple, requested, known[requested], ",".join(absent))
