"""What the tests of the server's routes share: a tiny model that reasons and calls, and things to ask it."""

from functools import partial

from tests.support.chats import END, chat_model
from tests.support.serving import script_answers

TEMPLATE = (
    "{% for t in tools or [] %}Use {{ t.function | tojson }}.{% endfor %}"
    "{% if reasoning_effort is defined %}Effort: {{ reasoning_effort }}.{% endif %}"
    "{% for m in messages %}{{ '<a>' if m.role == 'assistant' else '<u>' + m.role + ' ' + m.name | default('') + ':' }}"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content or '' }}"
    "{% for c in m.tool_calls or [] %}<tool_call>\n"
    "{{ {'name': c.function.name, 'arguments': c.function.arguments} | tojson }}\n</tool_call>{% endfor %}"
    "<end>{% endfor %}"
    "{% if add_generation_prompt %}<a>{{ '<think></think>' if enable_thinking is false }}{% endif %}"
)
ASK = [{"role": "user", "content": "Tide?"}]
PORT = {
    "type": "object",
    "properties": {"port": {"enum": ["Hull", "Cork"]}},
    "required": ["port"],
    "additionalProperties": False,
}
TIDE = {"name": "tide", "description": "Looks it up.", "parameters": PORT}
TOOLS = [{"type": "function", "function": TIDE}]

served_model = partial(chat_model, TEMPLATE)


def call_of(port):
    return f'<tool_call>\n{{"name": "tide", "arguments": {{"port": "{port}"}}}}\n</tool_call>'


TWO_CALLS = f"<think>Two ports.</think>Let me look.{call_of('Hull')}\n{call_of('Cork')}"


def says(monkeypatch, text):
    script_answers(monkeypatch, served_model(), text, END)
