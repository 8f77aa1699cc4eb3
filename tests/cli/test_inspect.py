import json

import numpy as np

import einloom as el
from einloom._backends.cpu.runtime.profile import profile
from einloom._transforms.jit import Jitted
from tests.support.commands import refusal, succeed
from tests.support.models import tiny_folder


def test_the_program_the_tables_and_the_trace_agree(tmp_path):
    shown = succeed(
        "inspect", tiny_folder(), "--tokens", 7, "--quantize", "q4_0", "--trace", tmp_path / "t.json"
    ).stdout
    program, *tables = shown.split("\n\n")
    assert program.startswith("program(") and "attention" in program
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    for track, (table, title) in enumerate(zip(tables, ["prefill of 7", "decoding after 7"], strict=True)):
        summary, _, *rows = table.splitlines()
        steps = [event for event in events if event["ph"] == "X" and event["tid"] == track]
        assert summary.startswith(title) and f"in {len(steps)} steps" in summary
        assert sum(int(row.split()[2]) for row in rows) == len(steps)
    (head,) = {tuple(event["args"].values()) for event in events if event["name"] == "product [1, 64] @ [64, 272] q8_0"}
    assert head == (2 * 64 * 272, 4 * (64 + 272) + 272 * 2 * 34)


def test_shards_are_refused():
    assert "leave out --device and --shards" in refusal("inspect", tiny_folder(), "--shards", 2)


def test_profiling_runs_a_loop_whole_and_leaves_the_call_usable():
    x = np.ones((5, 5), np.float32)
    result, call = Jitted(lambda x: el.scan(lambda h, _: (h @ x, None), x, length=3)[0] + 1).call((x,), {})
    assert "Loop" in [step.label for step in profile(call).steps] and result.numpy().max() == 126
    x *= 2
    call.run()
    assert result.numpy().max() == 2001
