import transformers

from einloom._text.messages import Chat
from tests.support.checkpoints import write_checkpoint
from tests.text.test_chat_template import MESSAGES, template_of

EVERY_FEATURE = """{{ bos_token }}
{% set seen = namespace(count=0) %}
{% for message in messages %}
    {% if seen.count == 2 %}{% break %}{% endif %}
    {% set seen.count = seen.count + 1 %}
    {% if message.role == 'assistant' %}
        {% generation %}[{{ message['content'] | trim }}]{% endgeneration %}
    {% else %}
        {{- message | tojson }}{{ message | tojson(indent=1) }}
    {% endif %}
{% endfor %}
{{ tools is none }} {{ unheard_of is defined }} {{ add_generation_prompt }}
"""


def test_renders_as_transformers_does(tmp_path):
    write_checkpoint(tmp_path, template=EVERY_FEATURE)
    peer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    expected = peer.apply_chat_template(MESSAGES, tokenize=False, add_generation_prompt=True)
    assert "[b]" in expected and template_of(tmp_path).render(Chat(MESSAGES)) == expected
