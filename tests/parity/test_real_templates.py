"""Over real chat templates: exactly the tokens that a model would have to generate are learnt, after exactly the prompt
that it would be given, with the token that stops it. Or else the record is refused, and says why.
"""

import json
import re
from itertools import product

import pytest
import transformers

import einloom as el
from einloom._training.data.examples import read_dataset
from einloom._training.data.source import DataSource
from tests.support.examples import exchanges
from tests.support.llama_cpp_source import chat_templates
from tests.support.real_templates import record, stop_tokens, write_model

TEMPLATES = chat_templates()
CASES = list(product([False, True], [False, True], ["none", "field", "tags"]))
# Only these may be refused although Transformers renders them. The names are patterns.
DROP_CALLS = "LFM2-8B|LFM2.5-Instruct|granite-3.3"
STOP_BEFORE_CALLS = "GigaChat3-"
DROP_TEXT_BESIDE_CALLS = "Llama-3.[123]-.*Instruct|Mistral-Nemo|Mistral-Small|Hermes|Cohere|MiniMax-M1|muse"
# Their prompts close the reasoning unless told otherwise, or they have no place for it before a final answer.
DO_NOT_REASON = "QwQ|R1-Distill-Qwen|DeepSeek-V[34]|Laguna-XS|Hy3|gemma-4|r7b|Solar|Ministral|Apriel-1.5"
# With tools, these get the generic format, which Transformers lacks.
IGNORE_TOOLS = "SmolLM3|Qwen3-ASR|gemma-2|rwkv|Phi-3.5|R1-Distill|DeepSeek-V3.1|llama-cpp-deepseek"


def may_be_refused(name, tools, reasoning):
    patterns = [DROP_CALLS, STOP_BEFORE_CALLS] if tools else []
    patterns += [DO_NOT_REASON] if reasoning != "none" else []
    patterns += [DROP_TEXT_BESIDE_CALLS] if tools and reasoning == "tags" else []
    return any(re.search(pattern, name) for pattern in patterns)


def peer_text(peer, data, count, prompt):
    """Of the first messages, or None if Transformers fails on them."""
    try:
        return peer.apply_chat_template(
            data["messages"][:count],
            data.get("tools"),
            tokenize=False,
            add_generation_prompt=prompt,
            **data.get("chat_template_kwargs", {}),
        )
    except Exception:
        return None


def own_words(message):
    """They are in no other message."""
    call = "Ullapool" if "tool_calls" in message else ""
    return re.findall(r"\w{5,}", re.sub("</?think>", "", message["content"]) + " " + call)


def check(name, folder, model, peer, data):
    """Raises DataError if the record is refused."""
    path = folder / "data.jsonl"
    path.write_text("\n" + json.dumps(data))
    dataset = read_dataset(DataSource(path), model._prompts, 16384)
    messages, stops = data["messages"], stop_tokens(TEMPLATES[name])
    answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    learnt = exchanges(dataset)
    assert len(learnt) == len(answers)
    is_generic = "tools" in data and re.search(IGNORE_TOOLS, name)
    for index, (prompt_ids, answer_ids) in zip(answers, learnt):
        message, prompt, answer = messages[index], *map(model.tokenizer.decode, (prompt_ids, answer_ids))
        assert prompt_ids == model.encode_prompt(messages[:index], data.get("tools"), data.get("chat_template_kwargs"))
        if is_generic:
            assert "Gives tides." in prompt
        elif (expected := peer_text(peer, data, index, prompt=True)) is not None:
            assert prompt_ids == peer.encode(expected, add_special_tokens=False)

        assert [peer.decode([token]) in stops for token in answer_ids] == [False] * (len(answer_ids) - 1) + [True]
        assert all(answer.count(word) == 1 for word in own_words(message))
        others = [word for other in messages if other is not message for word in own_words(other)]
        assert not any(word in answer for word in others)
        reasoning = message.get("reasoning_content", "")
        assert reasoning in answer or any("reasoning_content" in remark for remark in dataset.remarks)
        assert answer.count("</think>") + prompt.rstrip().endswith("</think>") <= 1
        assert not (prompt.rstrip().endswith("<think>") and "<think>" in answer)

        # Nothing of what the template writes at the end of any chat, but for the signs that end a turn.
        history = peer_text(peer, data, index, prompt=False) or ""
        assert len(history) < 100 or history.rstrip()[-100:] not in answer

        # Where the template simply appends all of the message, the answer is that text.
        whole = peer_text(peer, data, index + 1, prompt=False) or ""
        if not is_generic and whole.startswith(prompt) and reasoning in whole and "<think>" not in message["content"]:
            added = whole.removeprefix(prompt)
            assert added.startswith(answer) or answer.startswith(added.rstrip())


@pytest.fixture
def loaded(name, tmp_path):
    folder = write_model(tmp_path, TEMPLATES[name])
    return folder, el.models.load(folder), transformers.AutoTokenizer.from_pretrained(folder)


def test_all_the_templates_are_there():
    assert len(TEMPLATES) == 82


@pytest.mark.parametrize("name", TEMPLATES)
def test_what_is_learnt(name, loaded):
    for system, tools, reasoning in CASES:
        data = record(system, tools, reasoning)
        try:
            check(name, *loaded, data)
        except el.DataError as error:
            assert re.search(r"data\.jsonl:2: .*(chat template|stop token)", str(error))
            peer_fails = peer_text(loaded[2], data, len(data["messages"]), prompt=False) is None
            assert peer_fails or may_be_refused(name, tools, reasoning), (system, tools, reasoning, error)


@pytest.mark.parametrize("name", [name for name in TEMPLATES if re.search("QwQ|R1-Distill-Qwen|V[34]|Laguna-XS", name)])
@pytest.mark.parametrize("reasoning", ["field", "tags"])
def test_a_record_can_switch_reasoning_on(name, loaded, reasoning):
    switches = {"enable_thinking": True, "thinking": True}
    check(name, *loaded, record(True, False, reasoning) | {"chat_template_kwargs": switches})


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_long_chat_is_learnt_as_each_of_its_answers_would_be_alone(name, loaded):
    turns = [("user", "Query{}?"), ("assistant", "Reply{}.")]
    messages = [{"role": role, "content": text.format(chr(97 + n))} for n in range(19) for role, text in turns]
    data = {"messages": messages}
    if peer_text(loaded[2], data, len(messages), prompt=False) is None:
        with pytest.raises(el.DataError):
            check(name, *loaded, data)
    else:
        check(name, *loaded, data)


@pytest.mark.filterwarnings("ignore:the model's chat template leaves")
@pytest.mark.parametrize("name", TEMPLATES)
def test_a_users_text_adds_no_control_token(name, loaded):
    _, model, peer = loaded
    special = {token: added.content for token, added in peer.added_tokens_decoder.items() if added.special}

    def control_tokens(text, data):
        messages = [m | {"content": text} if m["role"] in ("user", "tool") else m for m in data["messages"][:-1]]
        return [token for token in model.encode_prompt(messages, data.get("tools")) if token in special]

    for data in (record(False, False, "none"), record(False, True, "none")):
        if peer_text(peer, data, len(data["messages"]) - 1, prompt=True) is not None:
            assert control_tokens("a " + " ".join(special.values()), data) == control_tokens("a", data)
