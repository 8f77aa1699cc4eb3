"""The decoding loop, for one prompt or many."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from einloom._distributed.process_group import ProcessGroup
from einloom._engine.answer import Answer, Completion
from einloom._engine.kv_cache import KVCache, join
from einloom._engine.options import Options
from einloom._engine.sampling import Sampler
from einloom._engine.stepper import MAX_ROWS, Params, Stepper
from einloom._errors import Error
from einloom._text.prompts import Prompt, PromptEncoder

# Room for an answer is reserved up to this many tokens; a longer one grows the cache.
_ANSWER_ROOM = 128
# Bounds a batch's cache (rows times the longest), so that many long prompts take turns instead of all the memory.
_MAX_BATCH_POSITIONS = 32_768


class _Sequence(NamedTuple):
    answer: Answer
    sampler: Sampler


@dataclass(frozen=True)
class Generator:
    """Immutable: all that changes during a call belongs to that call, so calls may overlap freely."""

    stepper: Stepper
    params: Params
    prompts: PromptEncoder
    processes: ProcessGroup

    def encode(self, prompt: object, options: Options, model_wrote_answers: bool = False) -> Prompt:
        return self.prompts.encode(
            prompt, options.tools, options.template_args, options.allow_special, model_wrote_answers
        )

    def begin(self, prompt: object, options: Options, model_wrote_answers: bool = False) -> Answer:
        """Check and encode a prompt; nothing runs yet."""
        if options.stop:
            self.prompts.require_tokenizer()
        encoded = self.encode(prompt, options, model_wrote_answers)
        stop_tokens = self.prompts.stop_tokens
        eos_ids = stop_tokens.of_chat if encoded.is_chat else stop_tokens.of_text
        return Answer(encoded, options, self.prompts.tokenizer, eos_ids, self.prompts.context_length)

    def new_cache(self) -> KVCache:
        return KVCache(self.stepper.cache_shape)

    def stream(self, answer: Answer, cache: KVCache | None = None) -> Iterator[str]:
        """Write the answer, giving its text as it comes. A `cache` is reused as far as it fits the prompt."""
        if answer.finish_reason is None:
            yield from filter(None, self._decode([answer], [cache or self.new_cache()]))

    def complete(self, prompts: Sequence[object], options: Options) -> list[Completion]:
        answers = []
        for number, prompt in enumerate(prompts):
            try:
                answers.append(self.begin(prompt, options))
            except Error as error:
                if len(prompts) > 1:
                    error.args = (f"prompt {number}: {error}",)
                raise
        for batch in _batches([answer for answer in answers if answer.finish_reason is None]):
            for _ in self._decode(batch, [self.new_cache() for _ in batch]):
                pass
        return [answer.completion() for answer in answers]

    def _decode(self, answers: Sequence[Answer], caches: Sequence[KVCache]) -> Iterator[str]:
        """Write the answers to their ends, giving the text of each token. No arithmetic goes to padding: each prompt
        is read on its own, and a finished row leaves the batch.
        """
        self._check_that_ranks_agree(answers)
        rows: list[_Sequence] = []
        filled: list[KVCache] = []
        for answer, cache in zip(answers, caches):
            sampler = Sampler(answer.options, self.processes)
            spare = min(answer.max_tokens, _ANSWER_ROOM)
            prediction = self.stepper.prefill(self.params, cache, answer.prompt_ids, spare)
            yield answer.accept(sampler.pick(prediction, row=0))
            if answer.finish_reason is None:
                rows.append(_Sequence(answer, sampler))
                filled.append(cache)
        if rows:
            yield from self._decode_together(rows, join(filled))

    def _decode_together(self, rows: list[_Sequence], cache: KVCache) -> Iterator[str]:
        while rows:
            last_tokens = [answer.tokens[-1:] for answer, _ in rows]
            prediction = self.stepper.feed(self.params, cache, last_tokens)
            for row, (answer, sampler) in enumerate(rows):
                yield answer.accept(sampler.pick(prediction, row))
            unfinished = [row for row, (answer, _) in enumerate(rows) if answer.finish_reason is None]
            if 0 < len(unfinished) < len(rows):
                cache.keep_rows(unfinished)
            rows = [rows[row] for row in unfinished]

    def _check_that_ranks_agree(self, answers: Sequence[Answer]) -> None:
        if self.processes.is_distributed:
            request = repr([(answer.prompt_ids, answer.options) for answer in answers]).encode()
            self.processes.agree(f"generates for the prompts and options {hashlib.sha256(request).hexdigest()[:12]}")


def _batches(answers: Sequence[Answer]) -> Iterator[list[Answer]]:
    """Prompts of like length go together, because all rows of a cache have the capacity of its longest."""
    batch: list[Answer] = []
    for answer in sorted(answers, key=lambda answer: len(answer.prompt_ids)):
        positions = (len(batch) + 1) * (len(answer.prompt_ids) + answer.max_tokens)
        if batch and (len(batch) == MAX_ROWS or positions > _MAX_BATCH_POSITIONS):
            yield batch
            batch = []
        batch.append(answer)
    if batch:
        yield batch
