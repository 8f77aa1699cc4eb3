"""Walking through a grammar without a model."""

import jsonschema
import numpy as np

from einloom._engine.grammar import Grammars
from einloom._engine.options import Options
from einloom._text.detokenizer import Detokenizer
from einloom._text.prompts import Prompt
from einloom._text.tokenizer import Tokenizer
from tests.support.answers import completed
from tests.support.tokenizers import EOS

CHAT = Prompt([3], is_chat=True)


def closed(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


_SHORT, _SMALL = {"type": "string", "maxLength": 4}, {"type": "integer", "minimum": 3, "maximum": 40}
_BOAT = {"type": "object", "properties": {"name": _SHORT, "tender": {"$ref": "#/$defs/boat"}, "a:b": {"const": None}}}
TOOL_PARAMETERS = {
    "tide": closed(port=_SHORT, days=_SMALL) | {"required": ["port"]},
    "tide_table": closed(
        unit={"enum": ["m", "ft", "7", 8, None, [1, "a"], {"k": True}]},
        note={"anyOf": [{"type": "string", "pattern": "^[a-z0-9 ]{1,5}$"}, {"type": "null"}]},
        level={"anyOf": [_SHORT, _SMALL, {"type": "boolean"}]},
        depth={"type": "number", "exclusiveMinimum": 0, "maximum": 0.25},
    ),
    "sea-state.v2": {
        "properties": {
            "boat": {"$ref": "#/$defs/boat"},
            "stops": {"type": "array", "prefixItems": [_SMALL], "items": _SHORT, "minItems": 2, "maxItems": 3},
            "Day": {"type": "string", "format": "date"},
        },
        "$defs": {"boat": _BOAT | {"additionalProperties": False}},
    },
    "either": {"oneOf": [closed(by={"const": "sea"}, knots=_SMALL), closed(by={"const": "air"})]},
    "counts": {"type": "object", "additionalProperties": _SMALL, "maxProperties": 2, "propertyNames": _SHORT},
    "now": closed(),
}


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
        detokenizer = Detokenizer(self.tokenizer, prompt.preceding)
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

    def completions(self, count, prompt, start=(), **options):
        """As `texts`, but parsed. Each walk begins with the tokens of `start`."""
        rng, chosen, found = np.random.default_rng(0), Options(**options), []
        for _ in range(count):
            constraint = self.grammars.constraint(prompt, chosen, self.eos_ids)
            for token in start:
                constraint.accept(token)
            if (tokens := self.walk(constraint, rng, most=1500)) is not None:
                found.append(completed(prompt, self.tokenizer, [*start, *tokens]))
        assert len(found) >= count / 2
        return found


def assert_valid_calls(walker, prompt, walks, start=()):
    parameters = {tool.name: tool.parameters for tool in prompt.form.tools}
    completions = walker.completions(walks, prompt, start)
    for completion in completions:
        assert completion.tool_calls and not completion.content, completion.text
        for call in completion.tool_calls:
            assert jsonschema.Draft202012Validator(parameters[call["name"]]).is_valid(call["arguments"]), (
                completion.text
            )
    return completions


def random_schema(rng, depth=0):
    low = rng.randrange(-20, 20)
    leaves = [
        {"type": "integer", "minimum": low, "exclusiveMaximum": low + rng.randrange(4, 300), "multipleOf": 3},
        {"type": "number", "exclusiveMinimum": low / 8, "maximum": low / 8 + rng.choice([0.125, 1, 100])},
        {"type": ["string", "null"], "minLength": rng.randrange(3), "maxLength": 3},
        {"enum": rng.sample([0, 1.5, "a", "", None, False, [], {"a": 1}], 3)},
    ]
    if depth == 3 or rng.random() < 0.25:
        return rng.choice(leaves)
    first, second = random_schema(rng, depth + 1), random_schema(rng, depth + 1)
    properties = {"properties": {"a": first, "ab": second}, "required": rng.sample(["a", "ab"], rng.randrange(3))}
    return rng.choice(
        [
            {"anyOf": [first, second]},
            {"type": "array", "prefixItems": [first], "items": second, "minItems": rng.randrange(3), "maxItems": 3},
            {"type": "object", **properties, "additionalProperties": rng.choice([False, leaves[0]])},
            {"oneOf": [closed(tag={"const": 1}, a=first), closed(tag={"enum": [2, "1"]}, a=second)]},
        ]
    )
