import pytest

import einloom as el
from einloom._backends.cpu.runtime.workspace import Workspace
from einloom._engine.chat import Conversation
from einloom._engine.options import Options
from einloom._ops.paged import PAGE
from tests.support.checkpoints import CONTEXT
from tests.support.engines import record_steps
from tests.support.models import tiny_model


@pytest.fixture
def conversation():
    return Conversation(tiny_model()._generator, Options(max_tokens=12))


def say(conversation, question):
    answer, pieces = conversation.ask(question)
    assert "".join(pieces) == answer.text
    return answer


def answer_afresh(*contents):
    messages = [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(contents)]
    return tiny_model().generate(messages, max_tokens=12).text


def test_later_turns_match_a_fresh_run(conversation):
    contents = []
    for question in ("one", "two " * 80, "three"):
        contents += [question, say(conversation, question).text]
        assert contents[-1] == answer_afresh(*contents[:-1])


def test_only_tokens_past_the_common_prefix_run(conversation, monkeypatch):
    first = say(conversation, "a long question " * 10)
    steps = record_steps(monkeypatch)
    second = say(conversation, "more")
    assert steps[0].tokens[0] < len(second.prompt_ids) - len(first.prompt_ids) + PAGE


def test_an_interrupted_step_does_not_end_the_conversation(conversation, monkeypatch):
    def interrupted(workspace, owner, run=Workspace.run):
        run(workspace, owner)
        raise KeyboardInterrupt

    partial, pieces = conversation.ask("one")
    next(pieces)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Workspace, "run", interrupted)
        next(pieces)
    assert say(conversation, "two").text == answer_afresh("one", partial.text, "two")


def test_a_full_context_forgets_the_oldest_exchange(conversation):
    questions = [letter * (CONTEXT * 2 // 5) for letter in "xyz"]
    answers = [say(conversation, question).text for question in questions]
    assert conversation.forgotten == 1
    assert answers[2] == answer_afresh(questions[1], answers[1], questions[2])


def test_a_question_past_the_context_leaves_the_conversation_as_it_was(conversation):
    first = say(conversation, "one").text
    with pytest.raises(el.DataError, match="context length"):
        conversation.ask("x" * CONTEXT)
    assert say(conversation, "two").text == answer_afresh("one", first, "two")


def test_the_system_message_outlasts_a_full_context_and_clearing():
    conversation = Conversation(tiny_model()._generator, Options(max_tokens=12), system="Be brief.")
    say(conversation, "x" * (CONTEXT * 3 // 5))
    for question in ("y" * (CONTEXT * 3 // 5), "z"):
        answer = say(conversation, question)
        alone = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]
        assert (answer.prompt_ids, conversation.forgotten) == (tiny_model().encode_prompt(alone), 1)
        conversation.clear()


def test_a_system_message_past_the_context_is_refused_at_once():
    with pytest.raises(el.DataError, match="context length"):
        Conversation(tiny_model()._generator, Options(), system="x" * CONTEXT)
