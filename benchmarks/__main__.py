"""`python -m benchmarks [name ...]` prints the table in docs/performance.md."""

from __future__ import annotations

import importlib
import os
import subprocess
import sys
import tempfile

NAMES = (
    *("headline", "batching", "engines", "generation", "encoder", "gradients", "training", "matmul", "kernels"),
    *("startup", "growth", "sharding", "accuracy", "converting", "serving", "soak"),
    *("families", "texts", "own_family", "research", "finetuning", "quantised_training", "replicas", "avx2"),
)
# Some machines set these to work around old OpenBLAS builds. They would slow the peer down.
_HANDICAPS = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")


def main(names: list[str]) -> None:
    if unknown := set(names) - {*NAMES, "gpu"}:
        sys.exit(f"there is no benchmark {', '.join(unknown)}; choose from {', '.join(NAMES)} and gpu")
    if "BENCHMARK_PROCESS" in os.environ:
        for comparison in importlib.import_module(f"benchmarks.{names[0]}").compare():
            print(comparison, flush=True)
        return
    from einloom._backends.cpu.device import CPU

    machine = CPU.describe()
    print(f"{machine['CPU']}, {machine['threads']} threads\n")
    print("| work | einloom | peer | einloom's advantage (range) | goal | of the limit |")
    print("|---|---|---|---|---|---|", flush=True)
    threads = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], machine["threads"])
    quiet = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TRANSFORMERS_VERBOSITY": "error", "BENCHMARK_PROCESS": "1"}
    quiet["PYTHONWARNINGS"] = "ignore"
    environment = {name: value for name, value in os.environ.items() if name not in _HANDICAPS} | threads | quiet
    with tempfile.TemporaryDirectory() as files:
        environment.setdefault("BENCHMARK_FILES", files)
        for name in names or NAMES:
            subprocess.run([sys.executable, "-m", "benchmarks", name], env=environment, check=True)


if __name__ == "__main__":
    main(sys.argv[1:])
