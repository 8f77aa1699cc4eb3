"""The fields that every generating route takes, and the `Options` that they come to."""

from __future__ import annotations

import sys
from dataclasses import fields
from typing import Any, ClassVar

from einloom._engine.options import Options
from einloom._errors import ArgumentError
from einloom._server.api.bodies import RequestBody, Unimplemented, malformed
from einloom._server.catalogue import ServedLanguageModel
from einloom._server.limits import LONGEST_STOP, MOST_STOPS
from einloom._server.refusals import RefusedError, unimplemented
from einloom._server.wire import JsonObject

UNTIL_THE_CONTEXT_IS_FULL = sys.maxsize
_ANY_OBJECT = {"type": "object"}
_LEAST_TOP_P = 1e-30
_OPTION_NAMES = {field.name for field in fields(Options)}

# Clients of llama.cpp, vLLM and Ollama send these, and would take an answer to mean that they were followed.
_OF_OTHER_SERVERS: Unimplemented = {
    **dict.fromkeys(["typical_p", "typ_p", "tfs_z", "repeat_penalty", "length_penalty", "best_of"], (1,)),
    **dict.fromkeys(["mirostat", "mirostat_mode", "dry_multiplier", "xtc_probability", "dynatemp_range"], (0,)),
    **dict.fromkeys(["top_a", "min_tokens", "n_probs", "no_repeat_ngram_size", "logprobs", "top_logprobs"], (0,)),
    **dict.fromkeys(["top_n_sigma", "n_predict", "num_predict", "reasoning_budget"], (-1,)),
    **dict.fromkeys(["grammar", "suffix", "chat_template", "format"], ("",)),
    **dict.fromkeys(["stop_token_ids", "bad_words", "allowed_token_ids", "lora", "documents"], ([],)),
    **dict.fromkeys(["use_beam_search", "continue_final_message", "include_stop_str_in_output", "echo"], (False,)),
    **dict.fromkeys(["add_generation_prompt", "skip_special_tokens"], (True,)),
    **dict.fromkeys(["json_schema", "guided_json", "guided_regex", "guided_choice", "guided_grammar"], ()),
    **dict.fromkeys(["structured_outputs", "truncate_prompt_tokens", "prompt_logprobs", "prompt_embeds"], ()),
    **dict.fromkeys(["add_special_tokens", "enable_thinking", "think", "thinking_token_budget", "moderation"], ()),
    **dict.fromkeys(["ebnf", "do_sample", "max_length", "lora_path"], ()),
    **dict.fromkeys(["n", "n_cmpl", "num_beams"], (1,)),
    "options": ({},),
    # Arguments of `generate`.
    **dict.fromkeys(["schema", "regex", "template_args"], ()),
    "allow_special": (False,),
    # One vendor's fields on another's route.
    **dict.fromkeys(["max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens"], ()),
    **dict.fromkeys(["response_format", "reasoning", "reasoning_effort", "thinking", "system", "instructions"], ()),
    **dict.fromkeys(["stop_sequences", "tools"], ([],)),
}


class SamplingBody(RequestBody):
    UNIMPLEMENTED: ClassVar[Unimplemented] = _OF_OTHER_SERVERS

    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, Any] | None = None
    seed: int | None = None
    stop: str | list[Any] = ""
    ignore_eos: bool = False

    def options(self, served: ServedLanguageModel, longest: int = UNTIL_THE_CONTEXT_IS_FULL, **more: Any) -> Options:
        """`longest` is the route's own default for `max_tokens`. Any of `more` that is None counts as omitted."""
        own = {name: getattr(self, name) for name in SamplingBody.model_fields.keys() & _OPTION_NAMES}
        own |= {"stop": stop_strings(self.stop), **more}
        chosen = {"max_tokens": longest, **served.defaults} | {name: x for name, x in own.items() if x is not None}
        if self.top_k in (0, -1):  # as other servers spell no limit
            chosen["top_k"] = None
        if self.top_p == 0:
            chosen["top_p"] = _LEAST_TOP_P
        if self.seed is not None:
            chosen["seed"] = None if self.seed == -1 else self.seed % 2**63
        try:
            return Options(**chosen)
        except ArgumentError as error:
            first_word = str(error).partition(" ")[0]
            raise RefusedError(f"{error!s:.400}", first_word if first_word in _OPTION_NAMES else None) from None


def stop_strings(stop: str | list[Any], param: str = "stop") -> list[str]:
    """An empty one is how some clients say that they have none."""
    strings = [stop] if isinstance(stop, str) else stop
    if len(strings) > MOST_STOPS or not all(isinstance(text, str) and len(text) <= LONGEST_STOP for text in strings):
        raise malformed(param, f"at most {MOST_STOPS} strings, of up to {LONGEST_STOP} characters", stop)
    return [text for text in strings if text]


def schema_of(form: JsonObject | None, param: str) -> JsonObject | None:
    """Of OpenAI's `response_format` or `text.format`, or of Anthropic's `output_config.format`."""
    match form:
        case None | {"type": "text"}:
            return None
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
        case {"type": "json_schema" | "json_object", "schema": dict(schema)}:
            return schema
        case {"type": "json_object"}:
            return _ANY_OBJECT
        case {"type": str(kind)} if kind != "json_schema":
            raise unimplemented(f"{param}.type", kind)
    raise malformed(param, 'of the type "text", "json_object" or "json_schema", the last with a schema', form)
