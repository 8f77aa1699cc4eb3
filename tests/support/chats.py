"""Tiny chat models, with a token for each byte and three that frame a turn."""

import atexit
import shutil
import tempfile
from functools import cache
from pathlib import Path

import einloom as el
from tests.support.checkpoints import CONTEXT, write_checkpoint, write_json
from tests.support.tokenizers import byte_level

TURNS = "{% for m in messages %}{{ '<a>' if m.role == 'assistant' else '<u>' }}BODY{% endfor %}"
CHAT = TURNS.replace("BODY", "{{ m.content }}<end>") + "{{ '<a>' if add_generation_prompt }}"
_CALLS = "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
TOOL_CHAT = "{% for t in tools or [] %}Use {{ t.function.name }}.{% endfor %}" + CHAT.replace("<end>", _CALLS + "<end>")

ASK, REPLY = {"role": "user", "content": "Tide?"}, {"role": "assistant", "content": "Low."}
TOOLS = [{"type": "function", "function": {"name": "almanac"}}]
_CALL = {"id": "1", "type": "function", "function": {"name": "almanac", "arguments": '{"port":"Oban"}'}}
CALLING = {"role": "assistant", "content": None, "tool_calls": [_CALL]}


def chat_tokenizer():
    tokenizer = byte_level()
    tokenizer.add_special_tokens(["<u>", "<a>", "<end>"])
    tokenizer.add_tokens(["<buoy>"])
    return tokenizer


USER, BOT, END, BUOY = map(chat_tokenizer().token_to_id, ["<u>", "<a>", "<end>", "<buoy>"])


def write_chat_model(folder, template=CHAT, eos_token="<end>", eos_in_config="<end>", context=CONTEXT, weights=None):
    eos_id = chat_tokenizer().token_to_id(eos_in_config)
    write_checkpoint(folder, weights, chat_tokenizer, eos_token_id=eos_id, max_position_embeddings=context)
    settings = {"tokenizer_class": "TokenizersBackend", "eos_token": eos_token, "chat_template": template}
    write_json(folder / "tokenizer_config.json", settings)
    return folder


@cache
def chat_model(template=CHAT, **settings):
    folder = Path(tempfile.mkdtemp(prefix="einloom-chat-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return el.models.load(write_chat_model(folder, template, **settings))
