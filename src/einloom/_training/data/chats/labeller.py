"""What is learnt from a chat: for each answer, the tokens that a model would have to generate, after the prompt that
it would be given, with the token that stops it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from einloom._errors import CheckpointError, DataError
from einloom._text.dialects import in_dialect
from einloom._text.dropped import TOOLS, dropped_parts
from einloom._text.literal_text import Rendered
from einloom._text.messages import REASONING_KEYS, Chat, Message
from einloom._text.prompts import PromptEncoder, PromptTooLongError
from einloom._training.data.chats.answers import END_THINK, reads_reasoning, written_answer
from einloom._training.data.chats.endings import Written
from einloom._training.data.conversations import ChatRecord
from einloom._training.data.labelled import IGNORED, LabelledIds, ids_after
from einloom._training.data.reading import not_used

_ANSWERS_AT_ONCE = 8
_FIRST_MESSAGES_TRIED = 64
_KEPT_CHARACTERS_PER_TOKEN, _LEAST_KEPT_CHARACTERS = 16, 50_000
# These say nothing that a model could learn, or are checked in other ways.
_PLAIN_KEYS = ("role", "content", "tool_calls", "tool_call_id", "refusal", "annotations")


class _Exchange(NamedTuple):
    prompt: list[int]
    answer: list[int]


class ChatLabeller:
    def __init__(self, prompts: PromptEncoder, limit: int) -> None:
        self._prompts, self._limit = prompts, limit
        self._is_shown: dict[tuple[str, str], bool] = {}  # by a role and a key

    def sequences(self, record: ChatRecord, remarks: list[str]) -> Iterator[LabelledIds]:
        """One, unless the template rewrites earlier turns. What the user should know is added to `remarks`."""
        template = self._prompts.require_chat_template()
        chat = in_dialect(record.chat, template)
        chat = chat.with_messages(*map(self._shortened, chat.messages))
        remarks += self._unused_keys(chat)
        reader = _ChatReader(self._prompts, self._limit, self._stops, chat, remarks)
        stitched = reader.stitched(record.learnt) if len(record.learnt) > _ANSWERS_AT_ONCE else None
        yield from [stitched] if stitched else reader.one_by_one(record.learnt)
        reader.check_context()

    @cached_property
    def _stops(self) -> dict[str, int]:
        tokenizer = self._prompts.require_tokenizer()
        ids = sorted(token for token in self._prompts.stop_tokens.of_chat if 0 <= token < self._prompts.vocab_size)
        return {spelling: token for token in ids if (spelling := tokenizer.decode([token]))}

    def _unused_keys(self, chat: Chat) -> list[str]:
        template = self._prompts.require_chat_template()
        keys = {key for message in chat.messages for key, value in message.items() if value not in ("", [], {})}
        keys -= {*_PLAIN_KEYS, *REASONING_KEYS[1:]}
        if reads_reasoning(template, chat):
            keys.discard(REASONING_KEYS[0])
        unread = [key for key in sorted(keys) if not template.reads_key(key, chat)]
        for message in chat.messages:
            unread += [key for key in sorted(keys & message.keys()) if not self._shows(key, message, chat)]
        unread += [name for name in chat.template_args if not template.mentions(name, chat)]
        return [not_used(key) for key in unread]

    def _shows(self, key: str, message: Message, chat: Chat) -> bool:
        """A template that reads a key such as "name" in a call may still ignore it in a user's or system's message."""
        role, template = message["role"], self._prompts.require_chat_template()
        if role not in ("system", "user"):
            return True
        if (role, key) not in self._is_shown:
            without = {other: value for other, value in message.items() if other != key}
            texts = [template.try_render(chat.with_messages(each)) for each in (message, without)]
            self._is_shown[role, key] = not texts[0] or texts[0] != texts[1]
        return self._is_shown[role, key]

    def _shortened(self, message: Message) -> Message:
        """Without the middle of a text whose start alone is past the limit. Its end may close its reasoning."""
        for key in ("content", *REASONING_KEYS):
            text = message.get(key)
            if isinstance(text, str) and 2 * (kept := _needed_characters(text, self._prompts, self._limit)) < len(text):
                closing = END_THINK if END_THINK in text[kept:-kept] else ""
                message = {**message, key: text[:kept] + closing + text[-kept:]}
        return message


class _ChatReader:
    def __init__(
        self, prompts: PromptEncoder, limit: int, stops: dict[str, int], chat: Chat, remarks: list[str]
    ) -> None:
        self._prompts, self._limit, self._stops, self._chat, self._remarks = prompts, limit, stops, chat, remarks
        self._template = prompts.require_chat_template()
        self._last_read = 0  # the index of the last answer within the limit

    def one_by_one(self, answers: Sequence[int]) -> Iterator[LabelledIds]:
        """Each answer after its whole history. One goes on the last sequence if its prompt starts with all of that."""
        messages = self._chat.messages
        sequence, goes_on, awaits_question = LabelledIds([], []), False, False
        for index in answers:
            # Templates drop earlier reasoning only at a new question, so only there can a prompt get shorter.
            follows_question = messages[index - 1]["role"] == "user"
            if awaits_question and not follows_question:
                continue
            exchange = self._exchange(messages[:index], index)
            awaits_question = exchange is None
            if exchange is None:
                goes_on = True
                if follows_question:
                    break
                continue
            if exchange.prompt[: len(sequence.ids)] != sequence.ids:
                yield sequence
                sequence = LabelledIds([], [])
            _extend(sequence, exchange.prompt[len(sequence.ids) :], exchange.answer)
            self._last_read = index
        yield sequence._replace(goes_on=goes_on)

    def stitched(self, answers: Sequence[int]) -> LabelledIds | None:
        """The same in linear time, for a template that only appends; None for another.

        What an exchange adds is read from a chat of the opening messages and the last few. The result counts only if
        it is the last answer's real prompt and that answer.
        """
        messages = self._chat.messages
        opening = next(index for index in range(1, len(messages)) if messages[index]["role"] == "assistant")
        sequence, before = LabelledIds([], []), list[int]()
        start, last = opening, answers[0]
        for count, index in enumerate(answers):
            if len(sequence.ids) >= self._limit:
                break
            if count and count % _ANSWERS_AT_ONCE == 0:
                start = last
                if (overlap := self._try_exchange(messages[:opening], start)) is None:
                    return None
                before = overlap.prompt + overlap.answer
            exchange = self._try_exchange([*messages[:opening], *messages[start:index]], index)
            if exchange is None or exchange.prompt[: len(before)] != before:
                return None
            if len(sequence.ids) + len(exchange.prompt) - len(before) >= self._limit:
                break
            _extend(sequence, exchange.prompt[len(before) :], exchange.answer)
            before, last = exchange.prompt + exchange.answer, index
        real = self._exchange(messages[:last], last)
        if real is None or real.prompt + real.answer != sequence.ids:
            return None
        self._last_read = last
        return sequence._replace(goes_on=last != answers[-1])

    def check_context(self) -> None:
        if not self._last_read:
            return
        history = self._chat.with_messages(*self._chat.messages[: self._last_read])
        for part in dropped_parts(history, self._template, self._template.render(history)):
            if part == TOOLS:
                raise DataError('the chat template drops these "tools", so the model would never be told of them')
            self._remarks.append(f"the chat template leaves {part} out of the prompt")

    def _try_exchange(self, history: Sequence[Message], index: int) -> _Exchange | None:
        try:
            return self._exchange(history, index)
        except DataError:
            return None

    def _exchange(self, earlier: Sequence[Message], index: int) -> _Exchange | None:
        """The ids of this message after the earlier ones. None if their prompt alone fills the limit."""
        history = self._chat.with_messages(*earlier)
        try:
            if self._start_fills_limit(earlier):
                return None
            text = self._prompts.render_prompt(history)
            ids = self._prompts.encode_text(text, add_special_tokens=False, limit=self._limit)
            if len(ids) == self._limit:
                return None
            prompt = self._prompts.literal_text.located(history, text)
            ids = self._prompts.encode_rendered(prompt) if prompt.literal else ids
            written = written_answer(self._template, history, text, self._chat.messages[index], self._stops)
            return _Exchange(ids, self._answer_ids(prompt, ids, written))
        except PromptTooLongError:
            return None
        except (DataError, CheckpointError) as error:
            raise DataError(f"message {index + 1}: {error}") from error

    def _start_fills_limit(self, messages: Sequence[Message]) -> bool:
        """Spares the template a long history that has not been read yet, which it may take quadratic time over."""
        count = max(_FIRST_MESSAGES_TRIED, 2 * self._last_read)
        while 2 * count < len(messages):
            end = next((index + 1 for index in range(count, 0, -1) if messages[index]["role"] == "user"), 1)
            text = self._template.try_render(self._chat.with_messages(*messages[:end]))
            if len(self._prompts.encode_text(text, add_special_tokens=False, limit=self._limit)) == self._limit:
                return True
            count *= 2
        return False

    def _answer_ids(self, prompt: Rendered, prompt_ids: list[int], written: Written) -> list[int]:
        tokenizer, stop_tokens = self._prompts.require_tokenizer(), self._prompts.stop_tokens
        ending = stop_tokens.to_append(is_chat=True) if written.stop is None else [written.stop]
        if not ending:
            raise DataError("the model has no EOS token, so nothing could stop its answer")
        spelling = tokenizer.decode(ending)
        if written.stop is None:
            self._remarks.append(f"the chat template ends an answer with no stop token, so {spelling!r:.40} is added")

        def continued(text: str) -> list[int]:
            joint = self._prompts.encode_rendered(prompt._replace(text=prompt.text + text))
            if (ids := ids_after(prompt_ids, joint, text, tokenizer)) is None:
                raise DataError("the tokenizer has no tokens for the answer that go on from those of its prompt")
            return ids

        # With the stop token, since it may take the spaces before it; but not every tokenizer finds it in a text.
        text = written.text[: _needed_characters(written.text, self._prompts, self._limit)]
        ids = continued(text + spelling)
        if ids[-1:] != ending:
            ids = continued(text) + ending
        if early := stop_tokens.of_chat.intersection(ids[:-1]):
            raise DataError(f"the answer holds the stop token {min(early)}, so the model could never finish it")
        return ids


def _extend(sequence: LabelledIds, context: list[int], answer: list[int]) -> None:
    sequence.ids.extend(context + answer)
    sequence.labels.extend([IGNORED] * len(context) + answer)


def _needed_characters(text: str, prompts: PromptEncoder, limit: int) -> int:
    """How much of a text has many more tokens than the limit, or else its length."""
    kept = max(_LEAST_KEPT_CHARACTERS, _KEPT_CHARACTERS_PER_TOKEN * limit)
    if len(text) > kept and len(prompts.encode_text(text[:kept], False, limit=2 * limit)) == 2 * limit:
        return kept
    return len(text)
