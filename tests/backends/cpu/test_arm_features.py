"""Finding an ARM machine's instructions, from what owners of such machines have published of them."""

import re

import llvmlite.binding as llvm
import numpy as np
import pytest

import einloom as el
from einloom._backends.cpu import target as targets
from einloom._backends.cpu.device import CPU
from einloom._backends.cpu.kernels.code import I32, PTR, Code, module_text
from einloom._backends.cpu.kernels.generators import kernel_text
from einloom._backends.cpu.kernels.scheduler import scheduler_text
from einloom._backends.cpu.runtime.cache_key import cache_key
from einloom._backends.cpu.runtime.native import compile_object
from einloom._compiler import pipeline
from tests.support.arm_systems import detect, linux, macos, windows
from tests.support.quantised import product, random_blocks

# What /proc/cpuinfo calls each bit of AT_HWCAP and of AT_HWCAP2, in the order of Linux's asm/hwcap.h.
HWCAPS = {
    16: "fp asimd evtstrm aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm jscvt fcma lrcpc dcpop sha3 sm3"
    " sm4 asimddp sha512 sve asimdfhm dit uscat ilrcpc flagm ssbs sb paca pacg",
    26: "dcpodp sve2 sveaes svepmull svebitperm svesha3 svesm4 flagm2 frint svei8mm svef32mm svef64mm svebf16 i8mm bf16"
    " dgh rng",
}


def cpuinfo(features):
    bits = {name: (entry, 1 << bit) for entry, names in HWCAPS.items() for bit, name in enumerate(names.split())}
    found = [bits[name] for name in features.split()]
    return linux({entry: sum(bit for own, bit in found if own == entry) for entry in HWCAPS})


def sysctl(**features):
    return macos({f"hw.optional.arm.FEAT_{name}": value for name, value in features.items()})


# The lines of /proc/cpuinfo are whole, and come from the GitHub threads that are named.
PI_4 = cpuinfo("fp asimd evtstrm crc32 cpuid")  # nicolargo/glances 2616, like the next
PI_5 = cpuinfo("fp asimd evtstrm aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm lrcpc dcpop asimddp")
NEOVERSE_N1 = cpuinfo(  # Graviton 2's core, in archspec/archspec-json 41
    "fp asimd evtstrm aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm lrcpc dcpop asimddp ssbs"
)
_GRAVITON_3 = (
    "fp asimd evtstrm aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm jscvt fcma lrcpc dcpop sha3 sm3 sm4"
    " asimddp sha512 sve asimdfhm dit uscat ilrcpc flagm ssbs"
)
GRAVITON_3 = cpuinfo(f"{_GRAVITON_3} dcpodp svei8mm svebf16 i8mm bf16 dgh rng")  # archspec/archspec-json 83
GRAVITON_3_REPORTING_LESS = cpuinfo(_GRAVITON_3)  # archspec/archspec-json 51
# These are excerpts of `sysctl hw.optional`. The first two listings name no chip; their features tell which it is.
M1 = sysctl(LSE=1, DotProd=1, FP16=1, SHA3=1, BF16=0, I8MM=0)  # from a mail about a Linux guest on a Mac
M4 = sysctl(LSE=1, DotProd=1, FP16=1, SHA3=1, BF16=1, EBF16=0, I8MM=1, SME=1)  # from a guide to KleidiCV on a Mac
M2 = sysctl(LSE=1, DotProd=1, FP16=1, SHA3=1, BF16=1, I8MM=1, SME=0)  # from py-cpuinfo's test for an M2 Max
# These are no recordings, but the numbers that Microsoft documents. Windows knows 62 and above only from 24H2 on.
SNAPDRAGON_X_23H2, SNAPDRAGON_X_24H2 = windows({29, 30, 31, 34, 43}), windows({29, 30, 31, 34, 43, 62, 66, 67, 68})

DOTS, ALL, WIDENED = "neon lse dotprod", "neon lse dotprod i8mm bf16", "widened to float32"
MACHINES = {
    "Raspberry Pi 4": (PI_4, "cortex-a72", "neon", "no dot instruction", WIDENED),
    "Raspberry Pi 5": (PI_5, "cortex-a76", DOTS, "sdot", WIDENED),
    "Neoverse N1": (NEOVERSE_N1, "neoverse-n1", DOTS, "sdot", WIDENED),
    "Graviton 3": (GRAVITON_3, "neoverse-v1", ALL, "sdot, smmla", "bfdot, bfmmla"),
    "Graviton 3, reporting less": (GRAVITON_3_REPORTING_LESS, "neoverse-v1", DOTS, "sdot", WIDENED),
    "M1": (M1, "apple-m1", DOTS, "sdot", WIDENED),
    "M2": (M2, "apple-m2", ALL, "sdot", WIDENED),
    "M4": (M4, "apple-m4", ALL, "sdot", WIDENED),
    "a Mac without those sysctls": (sysctl(), "apple-m1", "neon", "no dot instruction", WIDENED),
    "Snapdragon X, 23H2": (SNAPDRAGON_X_23H2, "oryon-1", DOTS, "sdot", WIDENED),
    "Snapdragon X, 24H2": (SNAPDRAGON_X_24H2, "oryon-1", ALL, "sdot", "bfdot"),
}


@pytest.fixture
def assembly(monkeypatch):
    monkeypatch.setattr(
        llvm.TargetMachine, "emit_object", lambda machine, module: machine.emit_assembly(module).encode()
    )
    return lambda text, target: compile_object(text, target).decode()


@pytest.mark.parametrize("machine", MACHINES)
def test_what_is_found_and_shown(machine, monkeypatch):
    system, cpu, *wanted = MACHINES[machine]
    monkeypatch.setattr(targets, "host_target", lambda: detect(system, cpu))
    facts = CPU.describe()
    assert facts["CPU"] == f"{cpu} (aarch64)"
    assert [facts["features"], facts["integer products"], facts["bfloat16 products"]] == wanted


@pytest.mark.parametrize("machine", ["Raspberry Pi 4", "Graviton 3", "M4", "Snapdragon X, 24H2"])
def test_products_compile_to_the_instructions_that_are_shown(machine, assembly):
    system, cpu, _, *shown = MACHINES[machine]
    target, weight = detect(system, cpu), random_blocks(np.random.default_rng(0), "q4_0", 8, 64)

    def products(x, w, halves):
        return product(x, w), product(x[:1], w), product(halves, halves.rename(m="n"))

    graph = el.trace(products, el.spec("float32", m=8, k=64), weight, el.spec("bfloat16", m=8, k=64))._graph
    fused = pipeline.fuse(pipeline.optimise(graph), target.panel_width, [None, weight._value.type._encoding, None])
    texts = [kernel_text(step.work, target) for step in pipeline.plan(fused, [None] * 3, ()).steps]
    code = "".join(assembly(text, target) for text in [*texts, scheduler_text(target)])
    names = r"\b(?:sdot|smmla|bfdot|bfmmla)\b"
    # An even number of rows and a depth of whole rounds leave nothing for bfdot where there is bfmmla.
    wanted = set(re.findall(names, " ".join(shown).replace("bfdot, ", "")))
    assert set(re.findall(names, code)) == wanted


@pytest.mark.parametrize("name", ["", "neoverse-v2", "apple-m1"])
def test_a_name_brings_no_instruction_that_the_system_does_not_report(name, assembly):
    """LLVM would take SHA-3's eor3 for the one operation, and SVE's division for the other."""
    target = detect(GRAVITON_3, "neoverse-v1", name)
    code = Code(target, "f", [PTR])
    a, b, c = (code.load(code.offset(code.parameters[0], I32, 4 * i), I32, 4) for i in range(3))
    code.store((a ^ b ^ c) / b, code.parameters[0])
    assert not re.search(r"\beor3\b|\bz\d+\.", assembly(module_text([code]), target))


@pytest.mark.parametrize("system", [M1, M4], ids=["M1", "M4"])
def test_a_mac_takes_the_name_of_an_m1(system):
    target = detect(system, "apple-m4", "apple-m1")
    assert (target.cpu, target.features, target.integer_dot) == ("apple-m1", "+neon,+lse,+dotprod", "sdot")


@pytest.mark.parametrize(
    ("system", "name", "cause"),
    [
        (M1, "apple-m2", "needs i8mm, bf16, which this machine lacks"),
        (PI_4, "apple-m1", "needs lse, dotprod, which this machine lacks"),
        (M1, "haswell", "not a CPU that einloom knows; use one of generic, .*apple-m1"),
    ],
    ids=["M2 on M1", "M1 on Pi 4", "x86 on M1"],
)
def test_a_cpu_that_the_machine_cannot_stand_in_for_is_refused(system, name, cause):
    with pytest.raises(el.DeviceError, match=f"EINLOOM_CPU={name} .*{cause}"):
        detect(system, "generic", name)


def test_no_two_machines_share_cached_code():
    keys = {cache_key("a kernel", detect(system, cpu)) for system, cpu, *_ in MACHINES.values()}
    assert len(keys) == len(MACHINES)
