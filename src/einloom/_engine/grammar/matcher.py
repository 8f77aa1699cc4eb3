"""llguidance's matcher, behind methods that raise. Its own only note an error, and then allow nothing but EOS."""

from __future__ import annotations

import re
from collections.abc import Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import NDArray

from einloom._engine.grammar.trial import check_cost
from einloom._errors import DataError
from einloom._forking import delaying_fork

if TYPE_CHECKING:
    from llguidance import LLMatcher

# Otherwise a mask would hold only the usual tokens of a text that the grammar dictates, while a check took any.
_PREAMBLE = '%llguidance {"no_forcing": true}\n'
_BYTES = 255  # UTF-8 never has the last one
# Ten times the library's defaults, which a counted repetition of a Unicode class exceeds. Each is about 0.15 s of work.
_LIMITS = {"initial_lexer_fuel": 10_000_000, "step_lexer_fuel": 2_000_000, "step_max_items": 500_000}
# A slice's tokens are allowed all at once where the grammar takes any of them. The library's own suit only JSON.
_WORDS = "[a-zA-Z ]{1,10}"
_LONGEST_REASON = 300
_REWORDED = {
    "oneOf constraints": 'the branches of a "oneOf" may overlap; use "anyOf", or give each a property with a "const"',
    "recursion limit exceeded": "it is nested too deeply; use $ref",
    "grammar.symbols.len()": "it is too large",
}


class TokenTrie:
    """The model's tokens, followed by one for each byte, by which any text can be spelt, and by an EOS.

    The model's own EOS ids differ from one answer to the next, so llguidance is not told of them.
    """

    def __init__(self, pieces: Sequence[bytes]) -> None:
        import llguidance

        self.vocab_size = len(pieces)
        tokens = self._pieces = [*pieces, *(bytes([byte]) for byte in range(_BYTES)), b"\xff<end>"]
        self.eos = len(tokens) - 1
        described = SimpleNamespace(
            is_tokenizer_wrapper=True,
            tokens=tokens,
            eos_token_id=self.eos,
            bos_token_id=None,
            special_token_ids=[],
        )
        slices = [*llguidance.LLTokenizer.general_slices(), _WORDS]
        self.library = llguidance.LLTokenizer(cast(Any, described), slices=slices)

    def piece(self, token: int) -> bytes:
        return self._pieces[token]

    def spell(self, text: bytes) -> list[int]:
        return [self.vocab_size + byte for byte in text]


class Matcher:
    def __init__(self, library: LLMatcher, subject: str) -> None:
        self._library = library
        self._subject = subject

    @classmethod
    def compile_first(cls, trie: TokenTrie, lark: str, subject: str) -> Matcher:
        """For a grammar that has not been seen. `subject` is what an error calls it, such as "the schema"."""
        check_cost(_PREAMBLE + lark, trie.vocab_size, _LIMITS, subject)
        matcher = cls.compile(trie, lark, subject)
        matcher.copy().allowed_bits()  # which raises if nothing at all conforms
        return matcher

    @classmethod
    def compile(cls, trie: TokenTrie, lark: str, subject: str) -> Matcher:
        import llguidance

        limits = llguidance.LLParserLimits(**cast(Any, _LIMITS), verbose_errors=False)
        library = llguidance.LLMatcher(trie.library, _PREAMBLE + lark, log_level=0, limits=limits)
        # A warning means that something was approximated.
        problems = [library.get_error()] if library.is_error() else library.get_grammar_warnings()
        if problems:
            raise DataError(f"{subject} cannot be enforced: {_reason(problems[0])}")
        return cls(library, subject)

    def copy(self) -> Matcher:
        """It shares the lexer, and so any limit that this has hit."""
        return Matcher(self._library.deep_copy(), self._subject)

    def count_allowed(self, tokens: list[int]) -> int:
        count = self._library.validate_tokens(tokens)
        self._check()
        return count

    def allowed_bits(self) -> NDArray[np.uint8]:
        """A bit for each token of the trie, lowest first."""
        with delaying_fork():  # it holds the lexer's lock without the GIL
            bits = self._library.compute_bitmask()
        self._check()
        return np.frombuffer(bits, np.uint8).copy()

    def advance(self, tokens: list[int]) -> None:
        if tokens:
            self._library.consume_tokens(tokens)
            self._check()

    def dictated(self) -> bytes:
        """The text that must come next, up to any special token. After this its checks and masks may disagree."""
        text = self._library.compute_ff_bytes()
        self._check()
        return text.partition(b"\xff")[0]

    @property
    def may_end(self) -> bool:
        accepting = self._library.is_accepting()
        self._check()
        return accepting

    @property
    def has_ended(self) -> bool:
        return self._library.is_stopped() and self.may_end

    def dead_end(self) -> DataError:
        return DataError(f"{self._subject} allows no token that the model has at this point of the answer")

    def _check(self) -> None:
        if not self._library.is_error():
            return
        error = self._library.get_error()
        if error.startswith("NoExtensionBias"):
            raise self.dead_end()
        raise DataError(f"{self._subject} is too complex to follow at this point ({_reason(error)}); simplify it")


def _reason(error: str) -> str:
    """Without the excerpt of the generated grammar, and without a backtrace."""
    for sign, reason in _REWORDED.items():
        if sign in error.partition("\n")[0]:
            return reason
    told = re.split(r"\n\s*\d+ \| |\n<", error)[0]
    without_position = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", told)
    return " ".join(without_position.split())[:_LONGEST_REASON]
