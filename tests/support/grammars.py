"""Walking through a grammar without a model."""

import numpy as np

from einloom._engine.grammar import Grammars
from einloom._engine.options import Options
from einloom._text.detokenizer import Detokenizer
from einloom._text.prompts import Prompt
from einloom._text.tokenizer import Tokenizer
from tests.support.tokenizers import EOS

CHAT = Prompt([3], is_chat=True)


class Walker:
    def __init__(self, tokenizer, vocab_size=None, eos_ids=(EOS,)):
        self.tokenizer = tokenizer if isinstance(tokenizer, Tokenizer) else Tokenizer(tokenizer.to_str(), "a test")
        self.vocab_size = vocab_size or self.tokenizer._backend.get_vocab_size()
        self.eos_ids = list(eos_ids)
        self.grammars = Grammars(self.tokenizer, self.vocab_size)
        # Left to itself a walk would hardly ever end a string, and would spend its time in whitespace.
        texts = [self.tokenizer.decode([token]) for token in range(self.vocab_size)]
        closes = np.array([text.strip() in ('"', "}", "]", ",", "\\") for text in texts])
        self.bias = np.where(closes, np.log(self.vocab_size / 30), 0).astype(np.float32)
        self.bias[list(self.tokenizer._added_tokens.keys() & range(self.vocab_size))] = np.log(self.vocab_size / 10)

    def constraint(self, prompt=CHAT, **options):
        return self.grammars.constraint(prompt, Options(**options), self.eos_ids)

    def allowed(self, constraint):
        logits = np.zeros(self.vocab_size, np.float32)
        constraint.mask(logits)
        return logits == 0

    def walk(self, constraint, rng, most=400):
        """Random tokens under the mask, or None if they do not end in time. The checks are held to the masks."""
        tokens = []
        while not constraint.is_complete:
            if len(tokens) == most:
                return None
            allowed = self.allowed(constraint)
            token = int(np.argmax(np.where(allowed, self.bias + rng.gumbel(size=self.vocab_size), -np.inf)))
            for tried in [token, *self.eos_ids, *rng.integers(self.vocab_size, size=3)]:
                assert constraint.allowed_prefix([tried]) == allowed[tried], (tokens, tried)
            constraint.accept(token)
            if token not in self.eos_ids:
                tokens.append(token)
        return tokens

    def text(self, tokens, prompt=CHAT):
        detokenizer = Detokenizer(self.tokenizer, () if prompt.is_chat else prompt.ids)
        return "".join(map(detokenizer.push, tokens)) + detokenizer.flush()

    def texts(self, count, prompt=CHAT, **options):
        """Of those among `count` walks that end, which must be at least half."""
        rng, chosen = np.random.default_rng(0), Options(**options)
        walks = [self.walk(self.grammars.constraint(prompt, chosen, self.eos_ids), rng) for _ in range(count)]
        ended = [self.text(tokens, prompt) for tokens in walks if tokens is not None]
        assert len(ended) >= count / 2
        return ended

    def admits(self, text, prompt=CHAT, **options):
        tokens = [*self.tokenizer.encode(text, add_special_tokens=False), self.eos_ids[0]]
        return self.constraint(prompt, **options).allowed_prefix(tokens) == len(tokens)
