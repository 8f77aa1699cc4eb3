"""A checkpoint for each real chat template, with that model's stop tokens, and the chats to try on them."""

import re

from tests.support.checkpoints import write_checkpoint, write_json
from tests.support.tokenizers import byte_level

# A model's stop tokens are the first of these groups whose first token its template spells.
STOPS = [
    ["<|return|>", "<|call|>"],
    ["<|flush|>", "<|calls|>"],
    ["<|content_model_end_sampling|>"],
    ["<|observation|>", "<|user|>"],
    ["<|assistant_end|>", "<|tools_suffix|>"],
    ["<turn|>", "<|tool_response>"],
    ["<|eot_id|>", "<|eom_id|>"],
    ["<|calls|>", "<|end|>"],
    *([token] for token in (
        "<|im_end|>", "<|ifm|im_end|>", "<|end_of_msg|>", "<seed:eos>", "<|END_OF_TURN_TOKEN|>", "<|message_sep|>",
        "<end_of_sentence>", "[e~[", "<SPECIAL_12>", "<sep>", "<｜end▁of▁sentence｜>", "<end_of_turn>",
        "<|end_of_text|>", "<|role_end|>", "<|eot|>", "</assistant>", "<|end|>",
    )),
]  # fmt: skip
_SPECIAL = re.compile(r"<[|｜][^<>\s'\"{}]+>|\[/?[A-Z_]{4,}\]|<\w+_of_\w+>")

_PARAMETERS = {
    "type": "object",
    "properties": {"port": {"type": "string", "description": "A town."}},
    "required": ["port"],
}
TOOLS = [
    {"type": "function", "function": {"name": "almanac", "description": "Gives tides.", "parameters": _PARAMETERS}}
]
_CALL = {"id": "call00001", "type": "function", "function": {"name": "almanac", "arguments": {"port": "Ullapool"}}}


def stop_tokens(source):
    if "hy_eos" in source:  # this one puts its tokens together
        return ["<｜hy_eos:opensource｜>"]
    return next((group for group in STOPS if group[0] in source), ["</s>"])


def write_model(folder, source):
    stops = stop_tokens(source)
    tokenizer = byte_level()
    tokenizer.add_special_tokens(sorted({*stops, *_SPECIAL.findall(source)}))
    ids = [tokenizer.token_to_id(stop) for stop in stops]
    sizes = {"vocab_size": 400, "max_position_embeddings": 16384}
    write_checkpoint(folder, tokenizer=lambda: tokenizer, eos_token_id=ids, **sizes)
    settings = {"tokenizer_class": "TokenizersBackend", "bos_token": "<s>", "eos_token": stops[0]}
    write_json(folder / "tokenizer_config.json", settings | {"chat_template": source})
    return folder


def record(system, tools, reasoning):
    """Two questions. `reasoning` is "none", in a "field", or in "tags". Each text has a word of its own."""

    def answer(thought, text, **more):
        if reasoning == "tags":
            text = f"<think>\n{thought}\n</think>\n\n{text}"
        thinking = {"reasoning_content": thought} if reasoning == "field" else {}
        return {"role": "assistant", "content": text, **thinking, **more}

    messages = [{"role": "system", "content": "Speak as harbourmaster."}] if system else []
    messages.append({"role": "user", "content": "Tide tonight?"})
    if tools:
        messages.append(answer("Consult tables.", "", tool_calls=[_CALL]))
        messages.append({"role": "tool", "name": "almanac", "tool_call_id": _CALL["id"], "content": "Ebbing fast"})
    messages += [answer("Moon waning.", "Low, señor."), {"role": "user", "content": "And Friday?"}]
    messages.append(answer("Springs coming.", "Higher by inches."))
    return {"messages": messages} | ({"tools": TOOLS} if tools else {})
