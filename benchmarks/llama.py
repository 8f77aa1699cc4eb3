"""llama.cpp and einloom on the very same GGUF file."""

from __future__ import annotations

import ctypes
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import llama_cpp
import numpy as np

import einloom as el
from benchmarks.gguf_export import export
from benchmarks.harness import prompt, require_alike
from einloom._backends.cpu.device import CPU
from einloom._formats.files import replacing

_BATCH = 512


class Peer:
    """Greedy, through the C interface: the Python package's sampler chain would slow it down."""

    def __init__(self, path: Path, context: int, rows: int) -> None:
        self.path = path
        self._llama = llama_cpp.Llama(str(path), n_ctx=32, verbose=False)
        assert self._llama.model_params.use_extra_bufts, "llama.cpp would not repack its weights"
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx, settings.n_seq_max = context * rows, rows
        settings.n_threads = settings.n_threads_batch = CPU.threads
        settings.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED
        self._context = llama_cpp.llama_init_from_model(self._llama.model, settings)
        self._batch = llama_cpp.llama_batch_init(_BATCH, 0, 1)

    def next_logits(self, rows: list[list[int]], start: int = 0) -> list[np.ndarray]:
        """Run equally many ids in each row, from position `start` on. What the cache held from there is dropped."""
        batch, length = self._batch, len(rows[0])
        memory = llama_cpp.llama_get_memory(self._context)
        if start:
            llama_cpp.llama_memory_seq_rm(memory, -1, start, -1)
        else:  # which alone empties a recurrent state
            llama_cpp.llama_memory_clear(memory, False)
        tokens = [(row, i, token) for row, ids in enumerate(rows) for i, token in enumerate(ids)]
        for first in range(0, len(tokens), _BATCH):
            batch.n_tokens = len(tokens[first : first + _BATCH])
            for n, (row, i, token) in enumerate(tokens[first : first + _BATCH]):
                batch.token[n], batch.pos[n], batch.logits[n] = token, start + i, i == length - 1
                batch.n_seq_id[n], batch.seq_id[n][0] = 1, row
            assert llama_cpp.llama_decode(self._context, batch) == 0
        places = [llama_cpp.llama_get_logits_ith(self._context, row - len(rows)) for row in range(len(rows))]
        return [np.ctypeslib.as_array(place, (self._llama.n_vocab(),)) for place in places]

    def recall(self, ids: list[int], source: str) -> None:
        """Have a long prompt in the cache. Reading it takes minutes, so all files of a model share its keys and values.

        They are float16 for any mix, and the time of a step does not depend on their values.
        """
        path = Path(os.environ["BENCHMARK_FILES"], f"{source.rpartition('/')[2]}-{len(ids)}-tokens.state")
        tokens, count = (llama_cpp.llama_token * len(ids))(*ids), ctypes.c_size_t()
        if not path.exists():
            self.next_logits([ids])
            with replacing(path) as scratch:
                assert llama_cpp.llama_state_seq_save_file(self._context, bytes(scratch), 0, tokens, len(ids))
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)
        assert llama_cpp.llama_state_seq_load_file(self._context, bytes(path), 0, tokens, len(ids), ctypes.byref(count))
        assert tokens[: count.value] == ids, f"{path} is of another prompt"

    def generate_rows(self, rows: list[list[int]], count: int, start: int = 0) -> None:
        for _ in range(count):
            rows, start = [[int(logits.argmax())] for logits in self.next_logits(rows, start)], start + len(rows[0])

    def generate(self, ids: list[int], count: int) -> None:
        self.generate_rows([ids], count)

    def close(self) -> None:
        llama_cpp.llama_batch_free(self._batch)
        llama_cpp.llama_free(self._context)
        self._llama.close()


@contextmanager
def both(source: str, kind: str, context: int = 1024, rows: int = 1) -> Iterator[tuple[object, Peer]]:
    """`kind` is the type of every matrix in the file."""
    with tempfile.TemporaryDirectory() as scratch:
        path = export(el.models.load(source)._checkpoint.folder, Path(scratch, "model.gguf"), kind)
        with opened(path, context, rows) as pair:
            yield pair


@contextmanager
def opened(path: Path, context: int = 1024, rows: int = 1) -> Iterator[tuple[object, Peer]]:
    model, peer = el.models.load(path, speculate=False), Peer(path, context, rows)
    prompts = [prompt(16, n) for n in range(rows)]
    for ours, theirs in zip(model.logits(prompts).numpy()[:, -1], peer.next_logits(prompts)):
        require_alike(ours, theirs)
    yield model, peer
    peer.close()
