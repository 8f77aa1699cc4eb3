"""The benchmark for GPUs has few chances to run on one, so it is rehearsed. No time is looked at."""

import pytest

pytest.importorskip("transformers")

from benchmarks import gpu, harness

SMALL = {"num_hidden_layers": 1, "hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4}


def test_every_kind_of_row_runs(emulator, monkeypatch):
    monkeypatch.setattr(harness, "_SETTLE_SECONDS", 0)
    monkeypatch.setattr(gpu, "_ROUNDS", 1)
    monkeypatch.setattr(gpu, "new_prompt", lambda length: [token % 64 for token in harness.new_prompt(length)])
    cases = [gpu.Case(2, 1, streams=2, temperature=0.7), gpu.Case(4, 0)]
    subject = gpu.SUBJECTS[0]._replace(cases=cases, changes=SMALL | {"vocab_size": 64})
    rows = list(gpu.compare_on(gpu.Gpu("cuda:0", "cpu", 1e12), subject))
    works = ["decode after 2, 2 streams, sampled", "prefill 4"]
    assert [row.work for row in rows] == [
        f"1.7B {held} on cuda:0, {w}" for w in works for held in ("bfloat16", "Q4_K_M")
    ]
    assert rows[0].limit > 2 * rows[1].limit and rows[2].limit is None
