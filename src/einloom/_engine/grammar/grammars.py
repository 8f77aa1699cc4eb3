"""From a request's options to the constraint on its answer."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Collection
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from einloom._engine.grammar.call_watch import CallWatch
from einloom._engine.grammar.constraint import Constraint
from einloom._engine.options import Options
from einloom._forking import RenewedLock
from einloom._text.answer_formats import AnswerForm
from einloom._text.prompts import Prompt
from einloom._text.tokenizer import Tokenizer, require_tokenizer

if TYPE_CHECKING:
    from einloom._engine.grammar.compiled import CompiledGrammar
    from einloom._engine.grammar.matcher import TokenTrie
    from einloom._engine.grammar.token_texts import TokenTexts

_KEPT_GRAMMARS = 16


class _LatestGrammar(NamedTuple):
    """A call's prompts share its options, so all but the first are spared reading the schema."""

    options: Options
    form: AnswerForm
    eos_ids: frozenset[int]
    grammar: CompiledGrammar


class Grammars:
    """A model's compiled grammars. llguidance is not imported, and nothing is built, until an answer is constrained."""

    def __init__(self, tokenizer: Tokenizer | None, vocab_size: int) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._lock = RenewedLock()
        self._texts: TokenTexts | None = None
        self._trie: TokenTrie | None = None
        self._compiled: OrderedDict[str, CompiledGrammar] = OrderedDict()
        self._latest: _LatestGrammar | None = None

    def constraint(self, prompt: Prompt, options: Options, eos_ids: Collection[int]) -> Constraint | None:
        """None if the answer is free."""
        form = prompt.form or AnswerForm()
        if options.schema is None and options.regex is None and not (form.required_tools or self._bars_calls(form)):
            return None
        latest, eos_ids = self._latest, frozenset(eos_ids)
        if latest is None or latest.options is not options or (latest.form, latest.eos_ids) != (form, eos_ids):
            latest = self._latest = _LatestGrammar(options, form, eos_ids, self._grammar(form, options, eos_ids))
        starts_a_text = latest.grammar.texts.starts_a_text(prompt.preceding)
        return Constraint(latest.grammar, eos_ids, starts_a_text)

    def call_watch(self, prompt: Prompt, options: Options, eos_ids: Collection[int]) -> CallWatch | None:
        """For an answer that `constraint` leaves free. None unless its form holds calls."""
        form = prompt.form
        if form is None or not (form.holds_calls and form.may_call):
            return None
        from einloom._engine.grammar.answers import marker_of_calls

        only_calls = replace(form, choice="required", in_reasoning=False, may_reason=False)
        calls = self.constraint(replace(prompt, form=only_calls, begins_answer=True), options, eos_ids)
        assert calls is not None
        return CallWatch(marker_of_calls(form), not (form.calls.start or form.calls.opener), calls, self.token_texts())

    def token_texts(self) -> TokenTexts:
        from einloom._engine.grammar.token_texts import TokenTexts

        with self._lock:
            if self._texts is None:
                self._texts = TokenTexts(require_tokenizer(self._tokenizer), self._vocab_size)
            return self._texts

    def _bars_calls(self, form: AnswerForm) -> bool:
        if not (form.tools and form.choice == "none"):
            return False
        from einloom._engine.grammar.answers import can_rule_out_calls

        return can_rule_out_calls(form, self._added_tokens())

    def _added_tokens(self) -> set[str]:
        return {token.content for token in require_tokenizer(self._tokenizer)._added_tokens.values()}

    def _special_tokens(self) -> dict[str, int]:
        spellings = require_tokenizer(self._tokenizer)._special_spellings
        return {spelling: token for token, spelling in spellings.items() if spelling and token < self._vocab_size}

    def _grammar(self, form: AnswerForm, options: Options, eos_ids: Collection[int]) -> CompiledGrammar:
        from einloom._engine.grammar.answers import answer_grammar, subject_of
        from einloom._engine.grammar.compiled import CompiledGrammar
        from einloom._engine.grammar.lark import LarkWriter
        from einloom._engine.grammar.matcher import TokenTrie

        lark = answer_grammar(LarkWriter(self._special_tokens(), self._added_tokens(), eos_ids), form, options)
        with self._lock:
            texts = self.token_texts()
            if self._trie is None:
                texts.check_that_pieces_add_up()
                self._trie = TokenTrie(texts.pieces)
            grammar = self._compiled.get(lark)
        if grammar is None:  # outside the lock, so that a large grammar holds up no other request
            grammar = CompiledGrammar(texts, self._trie, lark, subject_of(form, options))
        with self._lock:
            self._compiled[lark] = grammar
            self._compiled.move_to_end(lark)
            if len(self._compiled) > _KEPT_GRAMMARS:
                self._compiled.popitem(last=False)
        return grammar
