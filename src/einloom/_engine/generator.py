"""From prompts and options to the engine's requests, and from those to results."""

from __future__ import annotations

from collections import abc
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import islice
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from einloom._distributed.process_group import ProcessGroup
from einloom._engine.adapters import StackableAdapter
from einloom._engine.answer import Answer, Completion
from einloom._engine.engine import Engine
from einloom._engine.grammar import Grammars
from einloom._engine.options import Options
from einloom._engine.reasoning_budget import ReasoningBudget
from einloom._engine.requests import Generation, Request, Scoring
from einloom._engine.sampling import Sampler
from einloom._errors import Error
from einloom._ir.builder import eagerly
from einloom._records import record
from einloom._text.prompts import Prompt, PromptEncoder, check_token_range

_PROMPTS_AT_ONCE = 48  # fewer than a step takes
_DROPPED_FROM_HISTORY = 8  # tokens at a chat's end, such as an opened reasoning, that the next turn may leave out

R = TypeVar("R", bound=Request)


@record
class Generator:
    """One model's way into an engine, which models with other adapters may share."""

    engine: Engine
    adapter: StackableAdapter | None
    prompts: PromptEncoder
    grammars: Grammars
    processes: ProcessGroup

    def begin(self, prompt: object, options: Options, model_wrote_answers: bool = False) -> Generation:
        """Check and encode a prompt; nothing runs yet."""
        return self.begin_encoded(self.encode(prompt, options, model_wrote_answers), options)

    @eagerly()
    def encode(self, prompt: object, options: Options, model_wrote_answers: bool = False) -> Prompt:
        prompts = self.prompts
        if options.stop:
            prompts.require_tokenizer()
        if options.logit_bias:
            check_token_range(min(options.logit_bias), max(options.logit_bias), prompts.vocab_size)
        return prompts.encode(
            prompt,
            options.tools,
            options.template_args,
            options.allow_special,
            model_wrote_answers,
            options.tool_choice,
        )

    @eagerly()
    def begin_encoded(
        self, prompt: Prompt, options: Options, sample: int = 0, scores_prompt: bool = False
    ) -> Generation:
        """`sample` is its number among the answers to one prompt."""
        prompts = self.prompts
        eos_ids = prompts.stop_tokens.of_chat if prompt.is_chat else prompts.stop_tokens.of_text
        answer = Answer(prompt, options, prompts.tokenizer, eos_ids, prompts.context_length)
        endings = () if options.ignore_eos else eos_ids
        constraint = self.grammars.constraint(prompt, options, endings)
        call_watch = None if constraint else self.grammars.call_watch(prompt, options, endings)
        sampler = Sampler(options, prompt.ids, self.processes, constraint, sample)
        request = Generation(answer, sampler, self.adapter, call_watch, self._reasoning_budget(prompt), scores_prompt)
        if prompt.is_chat:
            request.expect_fork(len(prompt.ids) - _DROPPED_FROM_HISTORY)
        return request

    def _reasoning_budget(self, prompt: Prompt) -> ReasoningBudget | None:
        if prompt.form is None or prompt.form.reasoning_budget is None:
            return None
        closer = self.prompts.require_tokenizer().encode(prompt.form.reasoning_closer, add_special_tokens=False)
        return ReasoningBudget(prompt.form.reasoning_budget, closer)

    def stream(self, request: Generation) -> Iterator[str]:
        """Write the answer, giving its text as it comes."""
        request.is_stream = True
        try:
            self.engine.submit(request)
            while True:
                self.engine.run_until(lambda: request.has_ended or bool(request.pieces), [request])
                if not request.pieces:
                    break
                yield request.pieces.popleft()
            request.raise_failure()
        finally:
            self.engine.cancel(request)

    def complete(self, prompts: Sequence[object], options: Options) -> list[Completion]:
        requests = []
        for number, prompt in enumerate(prompts):
            with _numbering(number, len(prompts)):
                requests.append(self.begin(prompt, options))
        self._finish(requests)
        return [request.completion() for request in requests]

    def score(self, ids: list[int]) -> NDArray[np.float32]:
        request = Scoring(ids, self.adapter)
        self._finish([request])
        return request.logprobs

    def _finish(self, requests: Sequence[Request]) -> None:
        """Run them to their ends, or until one fails."""
        with closing(self.as_they_end(requests)) as ended:
            for number, request in ended:
                with _numbering(number, len(requests)):
                    request.raise_failure()

    def as_they_end(self, requests: Iterable[R]) -> abc.Generator[tuple[int, R], None, None]:
        """Runs them, and gives each with its number. Only so many are submitted at once, so other callers get in."""
        unsubmitted, running = enumerate(requests), dict[R, int]()
        try:
            while True:
                for number, request in islice(unsubmitted, _PROMPTS_AT_ONCE - len(running)):
                    running[request] = number
                    self.engine.submit(request)
                if not running:
                    return
                self._wait_for_one(list(running))
                for request in [request for request in running if request.has_ended]:
                    yield running.pop(request), request
        finally:
            for request in running:
                self.engine.cancel(request)

    def _wait_for_one(self, requests: Sequence[Request]) -> None:
        self.engine.run_until(lambda: any(request.has_ended for request in requests), requests)


@contextmanager
def _numbering(number: int, prompts: int) -> Iterator[None]:
    try:
        yield
    except Error as error:
        if prompts > 1:
            error.args = (f"prompt {number}: {error}",)
        raise
