"""Two network namespaces that stand for two machines. Their only link is to each other."""

import os
import shutil
import signal
import subprocess
import time
from contextlib import contextmanager, suppress

import pytest

ADDRESSES = "10.77.0.1", "10.77.0.2"


@contextmanager
def two_hosts():
    """Two network namespaces, each with one end of a veth pair of the same name."""
    names = [f"einloom{os.getpid()}{side}" for side in "ab"]
    steps = [f"netns add {name}" for name in names]
    steps.append(f"link add {names[0]} netns {names[0]} type veth peer name {names[1]} netns {names[1]}")
    for name, address in zip(names, ADDRESSES):
        # Without an IPv6 address, which libfabric would pick while it is still too new to bind.
        settings = f"link set {name} addrgenmode none", f"addr add {address}/24 dev {name}"
        steps += [f"-n {name} {setting}" for setting in (*settings, "link set lo up")]
    if not shutil.which("ip"):
        pytest.skip("network namespaces need the ip command")
    try:
        for step in steps:
            if (done := subprocess.run(["ip", *step.split()], capture_output=True, text=True)).returncode:
                pytest.skip(f"cannot make network namespaces here: ip {step}: {done.stderr.strip()}")
        connect(names)
        yield names
    finally:
        for name in names:
            for process in processes_on(name):  # of a test that has failed
                with suppress(ProcessLookupError):
                    os.kill(process, signal.SIGKILL)
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


def connect(names):
    for name in names:
        subprocess.run(["ip", "-n", name, "link", "set", name, "up"], check=True)
    for name in names:  # libfabric ignores a link until it is running, which takes up to a second
        while "state UP" not in subprocess.check_output(["ip", "-n", name, "link", "show", name], text=True):
            time.sleep(0.05)


def processes_on(name):
    return list(map(int, subprocess.run(["ip", "netns", "pids", name], capture_output=True).stdout.split()))


def on_host(name, *words):
    return ["ip", "netns", "exec", name, *map(str, words)]


def bytes_sent(name):
    return int(subprocess.check_output(on_host(name, "cat", f"/sys/class/net/{name}/statistics/tx_bytes")))
