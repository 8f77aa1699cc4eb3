"""From a request's options to the constraint on its answer."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Collection, Mapping

from einloom._engine.grammar.compiled import CompiledGrammar
from einloom._engine.grammar.constraint import Constraint
from einloom._engine.grammar.matcher import TokenTrie
from einloom._engine.grammar.patterns import PatternError, PatternWriter
from einloom._engine.grammar.schemas import SchemaWriter, as_json
from einloom._engine.grammar.token_texts import TokenTexts
from einloom._engine.options import Options
from einloom._errors import ArgumentError, DataError
from einloom._forking import RenewedLock
from einloom._text.prompts import Prompt
from einloom._text.tokenizer import Tokenizer, require_tokenizer

_KEPT_GRAMMARS = 16


class Grammars:
    """A model's compiled grammars. Nothing is imported or built until an answer is constrained."""

    def __init__(self, tokenizer: Tokenizer | None, vocab_size: int) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._lock = RenewedLock()
        self._tokens: tuple[TokenTexts, TokenTrie] | None = None
        self._compiled: OrderedDict[str, CompiledGrammar] = OrderedDict()
        self._latest: tuple[Options, CompiledGrammar] | None = None

    def constraint(self, prompt: Prompt, options: Options, eos_ids: Collection[int]) -> Constraint | None:
        """None if the answer is free."""
        if options.schema is None and options.regex is None:
            return None
        latest = self._latest
        if latest is None or latest[0] is not options:
            latest = self._latest = options, self._compile(*_content_rule(options))
        grammar = latest[1]
        return Constraint(grammar, eos_ids, grammar.texts.starts_a_text(() if prompt.is_chat else prompt.ids))

    def _compile(self, lark: str, subject: str) -> CompiledGrammar:
        with self._lock:
            if self._tokens is None:
                texts = TokenTexts(require_tokenizer(self._tokenizer), self._vocab_size)
                self._tokens = texts, TokenTrie(texts.pieces)
            grammar = self._compiled.pop(lark, None)
        if grammar is None:  # outside the lock, so that a large grammar holds up no other request
            grammar = CompiledGrammar(*self._tokens, lark, subject)
        with self._lock:
            self._compiled[lark] = grammar
            if len(self._compiled) > _KEPT_GRAMMARS:
                self._compiled.popitem(last=False)
        return grammar


def _content_rule(options: Options) -> tuple[str, str]:
    if options.schema is not None and options.regex is not None:
        raise ArgumentError("give either schema or regex, not both")
    if options.regex is not None:
        if not isinstance(options.regex, str):
            raise DataError(f"regex must be a string, not {type(options.regex).__name__}")
        try:
            return f"start: /(?:{PatternWriter(for_schema=False).whole(options.regex)})/", "the regex"
        except PatternError as error:
            raise DataError(f"the regex cannot be enforced: {error}") from None
    if not isinstance(options.schema, Mapping):
        raise DataError(f"schema must be a JSON Schema as a dict, not {type(options.schema).__name__}")
    writer = SchemaWriter(as_json(options.schema, "the schema"), "the schema")
    writer.check_root()
    return f"start: {writer.lark(writer.document.root)}", "the schema"
