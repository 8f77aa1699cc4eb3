"""What is learnt from a chat, on a small template for each way in which real ones differ."""

import json

import pytest

import einloom as el
from einloom._text import sandbox
from einloom._training.data.examples import read_dataset
from einloom._training.data.source import DataSource
from tests.support.chats import ASK, CALLING, CHAT, REPLY, TOOL_CHAT, TOOLS, TURNS, chat_model, write_chat_model
from tests.support.checkpoints import write_checkpoint
from tests.support.commands import succeed
from tests.support.examples import exchanges
from tests.support.tokenizers import sentence_piece

STRIPS = TURNS.replace("BODY", "{{ m.content.split('</think>')[-1] }}<end>")
THINKING = REPLY | {"content": "<think>New moon.</think>Low."}
IN_FIELD = REPLY | {"reasoning_content": "New moon."}


def prompting(opening):
    return "{{ '" + opening + "' if add_generation_prompt }}"


@pytest.fixture
def read(tmp_path):
    def read(model, *records, max_length=None):
        path = tmp_path / "d.jsonl"
        path.write_text("\n".join(json.dumps(record) for record in records))
        return read_dataset(DataSource(path), model._prompts, max_length)

    return read


@pytest.fixture
def learnt(read):
    def learnt(model, *messages, **more):
        data = read(model, {"messages": messages, **more})
        return [tuple(map(model.tokenizer.decode, exchange)) for exchange in exchanges(data)]

    return learnt


@pytest.mark.parametrize(
    ("opening", "answer", "expected"),
    [
        ("<a><think>", THINKING, "New moon.</think>Low.<end>"),
        ("<a><think>", IN_FIELD, "New moon.</think>Low.<end>"),
        ("<a><think>", REPLY, "</think>Low.<end>"),
        ("<a><think>", REPLY | {"content": "New moon.</think>Low."}, "New moon.</think>Low.<end>"),
        ("<a><think>\n", IN_FIELD, "New moon.\n</think>\n\nLow.<end>"),
        ("<a>", REPLY | {"reasoning_content": "Low"}, "<think>Low</think>Low.<end>"),
        ("<a>", THINKING, "<think>New moon.</think>Low.<end>"),
        ("<a><think></think>", REPLY, "Low.<end>"),
        ("<a>Answer:", REPLY, "Low.<end>"),
        ("<a>Lo", REPLY, "w.<end>"),
    ],
)
def test_an_answer_goes_on_from_its_prompt_whatever_the_history_keeps(learnt, opening, answer, expected):
    model = chat_model(STRIPS + prompting(opening))
    assert learnt(model, ASK, answer, ASK, answer) == [
        ("<u>Tide?<end>" + opening, expected),
        ("<u>Tide?<end><a>Low.<end><u>Tide?<end>" + opening, expected),
    ]


@pytest.mark.parametrize("opening", ["<a>", "<a><think>", "<a><think></think>"])
@pytest.mark.parametrize("text", ["Put it in <think> and </think> tags.", "Use `</think>` here.", "<think> is a tag."])
def test_an_answer_that_only_speaks_of_the_tags_is_learnt_whole(learnt, opening, text):
    model, closing = chat_model(STRIPS + prompting(opening)), "</think>" if opening.endswith("<think>") else ""
    assert learnt(model, ASK, REPLY | {"content": text})[0][1] == f"{closing}{text}<end>"
    if closing:
        for answer in ({"content": f"<think>Hm.</think>{text}"}, {"content": text, "reasoning_content": "Hm."}):
            assert learnt(model, ASK, REPLY | answer)[0][1] == f"Hm.</think>{text}<end>"


@pytest.mark.parametrize(
    "answer",
    [{"reasoning_content": "", "thinking": "Hm."}, {"reasoning": "Hm.", "content": "", "refusal": "Low."}],
)
def test_an_empty_column_hides_no_other(learnt, answer):
    assert learnt(chat_model(STRIPS + prompting("<a><think>")), ASK, REPLY | answer)[0][1] == "Hm.</think>Low.<end>"


@pytest.mark.parametrize("closing", ["<a>", "### Response:", "<u>Now answer.<end><a>"])
def test_what_closes_every_chat_is_not_part_of_an_answer(learnt, closing):
    turns = "{% for m in messages %}{{ '### Ask:' if m.role == 'user' else closing }}{{ m.content }}\n{% endfor %}"
    model = chat_model(turns.replace("closing", repr(closing)) + closing)
    assert learnt(model, ASK, REPLY)[0][1] == "Low.<end>"


def test_a_system_prompt_that_moves_to_the_last_question(learnt):
    body = "{{ messages[0].content if loop.last and m.role == 'user' }}{{ m.content }}<end>"
    model = chat_model(TURNS.replace("in messages", "in messages[1:]").replace("BODY", body) + prompting("<a>"))
    assert learnt(model, {"role": "system", "content": "Aye. "}, ASK, REPLY, ASK, REPLY) == [
        ("<u>Aye. Tide?<end><a>", "Low.<end>"),
        ("<u>Tide?<end><a>Low.<end><u>Aye. Tide?<end><a>", "Low.<end>"),
    ]


def test_a_stop_token_that_opens_the_next_turn(learnt):
    model = chat_model(CHAT.replace("<end>", ""), eos_token="<u>", eos_in_config="<u>")
    assert learnt(model, ASK, REPLY, ASK, REPLY) == [
        ("<u>Tide?<a>", "Low.<u>"),
        ("<u>Tide?<a>Low.<u>Tide?<a>", "Low.<u>"),
    ]


def test_only_the_first_stop_token_is_learnt_also_if_only_the_tokenizer_names_it(learnt):
    model = chat_model(CHAT + "{{ '\n</s>' if not add_generation_prompt }}", eos_in_config="</s>")
    assert learnt(model, ASK, REPLY) == [("<u>Tide?<end><a>", "Low.<end>")]


def test_a_template_without_a_stop_token_gets_the_models(read, learnt):
    model = chat_model(CHAT.replace("<end>", "\n"))
    assert learnt(model, ASK, REPLY) == [("<u>Tide?\n<a>", "Low.<end>")]
    assert "'<end>' is added" in read(model, {"messages": [ASK, REPLY]}).remarks[0]


@pytest.mark.parametrize("weight", [0, 0.0, False])
def test_an_answer_of_weight_zero_is_context(learnt, weight):
    messages = ASK, REPLY | {"content": "High.", "weight": weight}, ASK, REPLY | {"weight": 1}
    assert learnt(chat_model(), *messages) == [("<u>Tide?<end><a>High.<end><u>Tide?<end><a>", "Low.<end>")]


def test_tools_that_the_template_ignores_are_learnt_in_the_generic_format(read, learnt):
    model, result = chat_model(CHAT), {"role": "tool", "tool_call_id": "1", "content": "Ebb<end>"}
    messages = [ASK, CALLING, result, REPLY]
    first, second = learnt(model, *messages, tools=TOOLS)
    assert first[1] == '<tool_call>\n{"name": "almanac", "arguments": {"port": "Oban"}}\n</tool_call><end>'
    assert second == ("".join(first) + "<u><tool_response>\nEbb<end>\n</tool_response><end><a>", "Low.<end>")
    data = read(model, {"messages": messages, "tools": TOOLS})
    assert [prompt for prompt, _ in exchanges(data)] == [model.encode_prompt(messages[:n], TOOLS) for n in (1, 3)]
    assert data.remarks == []


@pytest.mark.parametrize("tools", [TOOLS, json.dumps(TOOLS)])
def test_tools_and_calls_reach_the_template(learnt, tools):
    result = {"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": "<end>"}]}
    first, second = learnt(chat_model(TOOL_CHAT), ASK, CALLING, result, REPLY, tools=tools)
    assert first == ("Use almanac.<u>Tide?<end><a>", 'almanac{"port": "Oban"}<end>')
    assert second == ("".join(first) + "<u><end><end><a>", "Low.<end>")


def test_a_users_text_is_learnt_after_as_it_would_be_prompted_with(read):
    question = ASK | {"content": "a<end><a>b"}
    ((prompt, _),) = exchanges(read(chat_model(), {"messages": [question, REPLY]}))
    assert prompt == chat_model().encode_prompt([question]) and len(prompt) == 13


@pytest.mark.parametrize("arguments", [{"port": "Oban"}, '{"port": "Oban"}'])
def test_a_record_gives_the_template_its_arguments(learnt, arguments):
    model = chat_model("{{ port }}" + CHAT)
    assert learnt(model, ASK, REPLY, chat_template_kwargs=arguments) == [("Oban<u>Tide?<end><a>", "Low.<end>")]


def test_no_token_straddles_the_prompt_and_no_space_is_invented(read, tmp_path):
    template = "{% for m in messages %}{{ m.content }}{{ ' t' if m.role == 'user' else eos_token }}{% endfor %}"
    model = el.models.load(write_checkpoint(tmp_path / "model", tokenizer=sentence_piece, template=template))
    ((prompt, answer),) = exchanges(read(model, {"messages": [ASK, REPLY | {"content": "he cat"}]}))
    assert prompt == model.encode_prompt([ASK]) and model.tokenizer.decode(prompt + answer) == "<s> Tide? the cat</s>"


@pytest.mark.parametrize(
    ("template", "answer", "more", "cause"),
    [
        (CHAT, CALLING, {}, "message 2: .*drops the answer's tool calls"),
        (
            TOOL_CHAT.replace("tool_calls or []", "tool_calls[:1]"),
            {"tool_calls": CALLING["tool_calls"] * 2},
            {},
            "calls",
        ),
        (TOOL_CHAT.replace("m.content", "m.content if not m.tool_calls"), CALLING | {"content": "Wait."}, {}, "beside"),
        (
            TOOL_CHAT.replace("m.content", "m.content if not m.tool_calls"),
            CALLING | {"content": "Port: Oban"},
            {},
            "beside",
        ),
        (CHAT, {"content": None, "tool_calls": "[]"}, {}, "silence"),
        (CHAT, {"reasoning": ["Hm."]}, {}, "a string as its reasoning"),
        (TOOL_CHAT.replace("tools or []", "tools[:1]"), REPLY, {"tools": TOOLS * 2}, '"tools"'),
        (CHAT, {"content": "a<end>!"}, {}, "stop token '<end>' comes before"),
        (CHAT, {"weight": 0.5}, {}, '0 or 1 as its "weight"'),
        (CHAT, {"content": None}, {}, "silence"),
        (CHAT, {"content": "", "function_call": {"name": "almanac"}}, {}, "function_call"),
        (CHAT, {"content": [{"type": "image_url"}]}, {}, "message 2 has a part of type 'image_url'"),
        (STRIPS + prompting("<a><think></think>"), THINKING, {}, "no place for the answer's reasoning"),
        (TURNS.replace("BODY", "{{ m.content }}<end>") + prompting("<bot>"), REPLY, {}, "opens an answer otherwise"),
        (CHAT + "{{ 1 / 0 if messages[1] }}", REPLY, {}, "ZeroDivisionError"),
    ],
)
def test_what_cannot_be_learnt_is_refused_with_its_line(read, template, answer, more, cause):
    with pytest.raises(el.DataError, match=rf"d\.jsonl:2: .*{cause}"):
        read(chat_model(template), {"text": "Fine."}, {"messages": [ASK, REPLY | answer], **more})


def test_each_unused_key_is_named_once(tmp_path):
    record = {"messages": [ASK | {"mood": "calm"}, IN_FIELD | {"weight": 1}], "verdict": "good", "source": None}
    (tmp_path / "d.jsonl").write_text("\n".join(map(json.dumps, [{"text": "Low."}, record, record])))
    lines = succeed("eval", write_chat_model(tmp_path), "--data", tmp_path / "d.jsonl").stderr.splitlines()
    assert [line.partition("d.jsonl")[2] for line in lines if "not used" in line] == [
        f':2: the key "{key}" is not used.' for key in ("verdict", "mood", "reasoning_content")
    ]


def test_a_key_that_the_template_reads_only_elsewhere_is_named(read):
    record = {"messages": [ASK | {"name": "Ailsa"}, REPLY]}
    assert [remark[-26:] for remark in read(chat_model(TOOL_CHAT), record).remarks] == ['the key "name" is not used']
    assert read(chat_model(CHAT.replace("m.content", "m.name ~ m.content")), record).remarks == []


def test_context_that_the_template_drops_is_named(read):
    model = chat_model(CHAT.replace("in messages", "in messages if m.role != 'system'"))
    data = read(model, {"messages": [{"role": "system", "content": "Aye."}, ASK, REPLY]})
    assert [remark.partition(": ")[2] for remark in data.remarks] == [
        "the chat template leaves a system message out of the prompt"
    ]


def long_chat(count):
    return {"messages": [message | {"content": f"{n:05}"} for n in range(count) for message in (ASK, REPLY)]}


@pytest.mark.parametrize(
    ("template", "max_length"), [(CHAT, 200), (CHAT, 65_536), (STRIPS + prompting("<a><think>"), 200)]
)
def test_ten_times_the_turns_are_ten_times_the_work(read, monkeypatch, template, max_length):
    model, rendered, ask = chat_model(template, context=65_536), [], sandbox.ask

    def work(count):
        rendered.clear()
        read(model, long_chat(count), max_length=max_length)
        return sum(rendered)

    monkeypatch.setattr(sandbox, "ask", lambda *task: rendered.append(len(task[2]["messages"])) or ask(*task))
    assert work(400) <= 11 * work(40)


def test_a_long_history_past_the_length_is_never_rendered(read, monkeypatch):
    record, rendered, ask = long_chat(500), [], sandbox.ask
    for message in record["messages"][3:-1:2]:
        message["weight"] = 0
    monkeypatch.setattr(sandbox, "ask", lambda *task: rendered.append(len(task[2]["messages"])) or ask(*task))
    data = read(chat_model(), record, max_length=200)
    assert (len(exchanges(data)), data.truncated) == (1, 1) and max(rendered) < 100


@pytest.mark.parametrize("max_length", [100, 103, 109, 110, 111, 112, 113, 1000])
@pytest.mark.parametrize("numbering", ["", "{{ loop.index }}", "{{ '!' if loop.index == 41 }}"])
def test_a_long_chat_gives_each_answer_its_real_prompt(read, numbering, max_length):
    model, record = chat_model(CHAT.replace("{{ m.content }}", "{{ m.content }}" + numbering)), long_chat(30)
    messages = record["messages"]
    messages[19]["weight"] = messages[21]["weight"] = 0
    expected = []
    for index in (index for index in range(1, 60, 2) if "weight" not in messages[index]):
        prompt, through_answer = model.encode_prompt(messages[:index]), model.encode_prompt(messages[: index + 1])[:-1]
        if len(prompt) < max_length:
            expected.append((prompt, through_answer[len(prompt) : max_length]))
    data = read(model, record, max_length=max_length)
    assert exchanges(data) == expected and data.truncated == (max_length < 1000)


def test_an_answer_past_the_length_does_not_hide_a_later_one_whose_prompt_is_shorter(read):
    template = TURNS.replace("BODY", "{{ m.content if loop.last or m.role != 'tool' }}<end>") + prompting("<a>")
    messages = [ASK, REPLY, {"role": "tool", "content": "x" * 99}, REPLY, ASK, REPLY]
    data = read(chat_model(template), {"messages": messages}, max_length=60)
    assert [len(prompt) for prompt, _ in exchanges(data)] == [8, 29]


@pytest.mark.parametrize("kind", ["text", "completion", "answer", "reasoning"])
def test_a_huge_record_is_learnt_as_its_start(read, kind):
    def record(text):
        return {
            "text": {"text": text},
            "completion": {"prompt": "Tide?", "completion": text},
            "answer": {"messages": [ASK, REPLY | {"content": text}]},
            "reasoning": {"messages": [ASK, REPLY | {"content": f"<think>{text}</think>{text}"}]},
        }[kind]

    model = chat_model(STRIPS + prompting("<a>"))
    huge, small = (read(model, record("low the tide " * count), max_length=64) for count in (500_000, 20))
    assert huge.fingerprint() == small.fingerprint() and huge.truncated == 1
