"""A tokenizer.json's vocabulary as a GGUF file's metadata.

A file cannot describe a tokenizer's steps. It can only name one of the ways in which llama.cpp splits a text, so we
look for the way that gives the same words.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any, NoReturn

import tokenizers
from gguf import TokenType

from einloom._errors import CheckpointError
from einloom._formats.gguf.pretokenizers import PRE_TOKENIZERS, PreTokenizer
from einloom._formats.gguf.sample_texts import plain_texts, rare_texts
from einloom._formats.gguf.tokenizer import NOT_SWALLOWING_IN_PHI3
from einloom._formats.gguf.tokenizer_steps import Json
from einloom._formats.gguf.writer import Metadata

COMPOSES = "tokenizer.ggml.normalizer.nfc"

_BYTE_TOKENS = frozenset(f"<0x{byte:02X}>" for byte in range(256))
_LONGEST_QUOTE = 300
# llama.cpp finds Gemma 4's thoughts and calls in the text of an answer, so these must be shown.
_GEMMA4_MARKERS = (
    "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", '<|"|>'
)  # fmt: skip


class VocabularyDescriber:
    """A tokenizer as it runs, for a model with `size` rows in its embedding. `origin` is its file, for messages."""

    def __init__(self, backend: Any, size: int, origin: object) -> None:
        self._backend, self._size, self._origin = backend, size, origin
        self._definition: Json = json.loads(backend.to_str())
        self._model: Json = self._definition["model"]

    def metadata(self, architecture: str = "") -> Metadata:
        if self._model["type"] != "BPE":
            self.refuse(f"its model is {self._model['type']}, and einloom writes only BPE")
        for option in ("continuing_subword_prefix", "end_of_word_suffix"):
            if self._model.get(option):
                self.refuse(f"its model has the {option} {self._model[option]!r}")
        if self._has_step("ByteLevel"):
            return self._byte_level()
        if not (self._model.get("byte_fallback") and self._model["vocab"].keys() >= _BYTE_TOKENS):
            self.refuse("it is neither byte-level nor has byte_fallback with a token for each byte")
        metadata = self._sentence_piece()
        is_gemma4 = architecture == "gemma4" and not metadata["tokenizer.ggml.add_space_prefix"]
        return self._as_gemma4(metadata) if is_gemma4 else metadata

    def swallows_as_phi3(self) -> bool:
        """Whether its added tokens take the blanks after them, as llama.cpp has them do for a model of that name."""
        takes = {token["content"]: token["rstrip"] for token in self._definition["added_tokens"]}
        exceptions = set(NOT_SWALLOWING_IN_PHI3)
        return exceptions | {"</s>"} <= takes.keys() and all(takes[token] != (token in exceptions) for token in takes)

    def refuse(self, cause: str) -> NoReturn:
        raise CheckpointError(
            f"{self._origin} cannot be written for llama.cpp: {cause}; save the model to a folder instead"
        )

    def describe_steps(self) -> str:
        stages = [f"{key} {_quoted(self._definition[key])}" for key in ("normalizer", "pre_tokenizer")]
        return " and ".join(stages)

    def _byte_level(self) -> Metadata:
        tokens, types = self._tokens()
        merges = self._merges()
        metadata = {
            "tokenizer.ggml.model": "gpt2",
            "tokenizer.ggml.pre": self._pre_tokenizer_name(),
            "tokenizer.ggml.tokens": tokens,
            "tokenizer.ggml.token_type": list(map(int, types)),
            "tokenizer.ggml.merges": merges,
        }
        return metadata | ({COMPOSES: True} if self._has_step("NFC") else {})

    def _sentence_piece(self) -> Metadata:
        """llama.cpp joins the neighbours that make the piece with the best score, so scores follow the merges."""
        tokens, types = self._tokens()
        ranks: dict[str, int] = {}
        for left, right in self._model["merges"]:
            ranks.setdefault(left + right, len(ranks))
        spellings = set(tokens)
        for number, token in enumerate(tokens):
            if token in _BYTE_TOKENS:
                types[number] = TokenType.BYTE
            elif token == self._model.get("unk_token"):
                types[number] = TokenType.UNKNOWN
            elif types[number] == TokenType.USER_DEFINED and (spaced := token.replace("▁", " ")) not in spellings:
                tokens[number] = spaced  # such a token is found in a text, and printed, just as it is spelt
        first_piece = self._backend.encode("a", add_special_tokens=False).tokens[0]
        return {
            "tokenizer.ggml.model": "llama",
            "tokenizer.ggml.pre": "default",
            "tokenizer.ggml.tokens": tokens,
            "tokenizer.ggml.token_type": list(map(int, types)),
            "tokenizer.ggml.scores": [-float(ranks.get(token, len(ranks))) for token in tokens],
            "tokenizer.ggml.add_space_prefix": first_piece.startswith("▁"),
        }

    def _as_gemma4(self, metadata: Metadata) -> Metadata:
        """The same pieces, joined by their merges instead of their scores."""
        tokens, types = metadata["tokenizer.ggml.tokens"], metadata["tokenizer.ggml.token_type"]
        shown = [int(TokenType.USER_DEFINED) if token in _GEMMA4_MARKERS else own for token, own in zip(tokens, types)]
        own = {"model": "gemma4", "pre": "gemma4", "token_type": shown, "merges": self._merges()}
        return metadata | {f"tokenizer.ggml.{key}": value for key, value in own.items()}

    def _merges(self) -> list[str]:
        # A piece with a plain space is in no word, so its merge would never apply; the file could not spell it either.
        merges = [f"{left} {right}" for left, right in self._model["merges"] if " " not in left + right]
        if not merges:
            self.refuse("it has no merges")
        return merges

    def _tokens(self) -> tuple[list[str], list[TokenType]]:
        """One for each row. An added token without a row is left out, since the model cannot take it either."""
        known = {number: (token, TokenType.NORMAL) for token, number in self._model["vocab"].items()}
        if (last := max(known, default=0)) >= self._size:
            raise CheckpointError(
                f"{self._origin} has ids up to {last:,}, but the model has only {self._size:,} tokens; "
                "the tokenizer and the weights must come from the same model"
            )
        for added in self._definition["added_tokens"]:
            known[added["id"]] = added["content"], TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
        spellings = {token for token, _ in known.values()}
        for number in set(range(self._size)) - known.keys():
            filler = f"[PAD{number}]"
            while filler in spellings:  # llama.cpp aborts on two tokens that are spelt alike
                filler += "_"
            known[number] = filler, TokenType.UNUSED
        rows = [known[number] for number in range(self._size)]
        return [token for token, _ in rows], [type_ for _, type_ in rows]

    def _pre_tokenizer_name(self) -> str:
        """Of those that split plain text alike, the one that also does best on the rest."""
        splitters = {name: _splitter(entry) for name, entry in _distinct_pre_tokenizers().items()}
        alike = list(splitters)
        for text in plain_texts():
            words = self._own_words(text)
            alike = [name for name in alike if _words(splitters[name], text) == words]
            if not alike:
                self.refuse(
                    f"none of llama.cpp's pre-tokenizers splits {text!r} as this does, with {self.describe_steps()}"
                )

        ignores_merges = bool(self._model.get("ignore_merges"))
        merging_alike = [name for name in alike if PRE_TOKENIZERS[name].ignores_merges == ignores_merges]
        if not merging_alike and (token := self._out_of_merges_reach()) is not None:
            self.refuse(
                f"it splits as {alike[0]!r} does, but has ignore_merges = {json.dumps(ignores_merges)}, "
                f"which changes the ids of {token!r}"
            )
        rare = {text: self._own_words(text) for text in rare_texts()}

        def differences(name: str) -> int:
            return sum(_words(splitters[name], text) != words for text, words in rare.items())

        return min(merging_alike or alike, key=differences)

    def _own_words(self, text: str) -> list[str]:
        splitter = self._backend.pre_tokenizer
        return [text] if splitter is None else _words(splitter, text)

    def _out_of_merges_reach(self) -> str | None:
        """A token that merging its bytes does not give. Without one, `ignore_merges` changes nothing."""
        added = {token["content"] for token in self._definition["added_tokens"]}
        merging = tokenizers.models.BPE(self._model["vocab"], list(map(tuple, self._model["merges"])))
        return next((t for t in self._model["vocab"] if t not in added and len(merging.tokenize(t)) > 1), None)

    def _has_step(self, kind: str) -> bool:
        stages = self._definition["normalizer"], self._definition["pre_tokenizer"]
        return any(step["type"] == kind for stage in stages for step in _steps(stage))


def _distinct_pre_tokenizers() -> dict[str, PreTokenizer]:
    """Each under its best known name, which old versions of llama.cpp are the likeliest to have."""
    names: dict[PreTokenizer, str] = {}
    for name, entry in PRE_TOKENIZERS.items():
        if entry.is_byte_level:
            names.setdefault(entry, name)
    return {name: entry for entry, name in names.items()}


def _splitter(entry: PreTokenizer) -> Any:
    steps = tokenizers.pre_tokenizers
    splits = [steps.Split(tokenizers.Regex(pattern), "isolated") for pattern in entry.patterns]
    return steps.Sequence([*splits, steps.ByteLevel(add_prefix_space=False, use_regex=False)])


def _words(splitter: Any, text: str) -> list[str]:
    return [word for word, _ in splitter.pre_tokenize_str(text)]


def _steps(stage: Json | None) -> Iterator[Json]:
    if stage is not None:
        yield stage
        for inner in stage.get("normalizers") or stage.get("pretokenizers") or ():
            yield from _steps(inner)


def _quoted(stage: Json | None) -> str:
    text = json.dumps(stage, ensure_ascii=False)
    return text if len(text) <= _LONGEST_QUOTE else text[:_LONGEST_QUOTE] + "..."
