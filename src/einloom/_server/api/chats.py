"""A chat as each of the three chat routes asks for it, and the order that it comes to."""

from __future__ import annotations

from dataclasses import field, replace
from typing import Any, Literal

from einloom._engine.options import Options
from einloom._records import record
from einloom._server.api.bodies import malformed
from einloom._server.api.sampling import SamplingBody
from einloom._server.catalogue import ServedLanguageModel
from einloom._server.refusals import RefusedError, unimplemented
from einloom._server.wire import JsonObject
from einloom._text.prompts import Prompt

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class ChatBody(SamplingBody):
    chat_template_kwargs: dict[str, Any] | None = None


@record
class AskedChat:
    """Its messages and tools are in the form of OpenAI's chat completions."""

    messages: list[JsonObject]
    tools: list[JsonObject] = field(default_factory=list)
    tool_choice: str | JsonObject = "auto"
    has_one_call: bool = False
    schema: JsonObject | None = None
    reasons: bool | None = None  # None leaves it to the template
    effort: ReasoningEffort | None = None
    reasoning_budget: int | None = None
    begun_answer: str = ""

    def encoded(self, body: ChatBody, served: ServedLanguageModel, **more: Any) -> tuple[Prompt, Options]:
        """`more` are fields of `Options`."""
        tools, choice = self._allowed_tools()
        options = body.options(
            served,
            tools=tools or None,
            tool_choice=choice,
            schema=self.schema,
            template_args=self._template_args() | (body.chat_template_kwargs or {}) or None,
            **more,
        )
        prompt = served.generator.encode(_with_results_named(self.messages), options)
        assert prompt.form is not None
        form = replace(
            prompt.form,
            has_one_call=self.has_one_call,
            holds_calls=any(tool["function"].get("strict") for tool in tools),
            reasoning_budget=self.reasoning_budget,
        )
        prompt = replace(prompt, form=form)
        if not self.begun_answer:
            return prompt, options
        if self.schema is not None or form.required_tools:
            raise RefusedError("an answer that is already begun cannot be held to a schema or to a call", "messages")
        return served.generator.prompts.with_answer_begun(prompt, self.begun_answer), options

    def _template_args(self) -> JsonObject:
        """Under the names that templates read."""
        reasons = self.reasons if self.reasons is not None or self.effort is None else self.effort != "none"
        arguments: JsonObject = {} if reasons is None else {"enable_thinking": reasons}
        return arguments if self.effort in (None, "none") else arguments | {"reasoning_effort": self.effort}

    def _allowed_tools(self) -> tuple[list[JsonObject], str | JsonObject]:
        """The model is told only of those that it may call."""
        match self.tool_choice:
            case {"type": "allowed_tools", "allowed_tools": allowed} | ({"type": "allowed_tools"} as allowed):
                return self._tools_among(allowed)
            case "auto" | "none" | "required" | {"type": "function"}:
                return self.tools, self.tool_choice
            case {"type": str(kind)}:
                raise unimplemented("tool_choice.type", kind)
            case other:
                raise malformed("tool_choice", '"auto", "none", "required" or a function', other)

    def _tools_among(self, allowed: object) -> tuple[list[JsonObject], str]:
        match allowed:
            case {"mode": "auto" | "required" as mode, "tools": list(listed)}:
                names = list(map(_name_of, listed))
                return [tool for tool in self.tools if tool["function"]["name"] in names], mode
        raise malformed("tool_choice", 'like {"type": "allowed_tools", "mode": "auto", "tools": [...]}', allowed)


def _name_of(tool: object) -> str:
    match tool:
        case {"function": {"name": str(name)}} | {"name": str(name)}:
            return name
    raise malformed("each of tool_choice's tools", "a function with a name", tool)


def _with_results_named(messages: list[JsonObject]) -> list[JsonObject]:
    """Some templates want a function's name beside its result, which the vendors' forms leave to the call's id."""
    names: dict[str, str] = {}
    named = []
    for message in messages:
        calls = message.get("tool_calls")
        for call in calls if isinstance(calls, list) else ():
            match call:
                case {"id": str(call_id), "function": {"name": str(name)}}:
                    names[call_id] = name
        match message:
            case {"role": "tool", "tool_call_id": str(call_id)} if call_id in names and not message.get("name"):
                message = message | {"name": names[call_id]}
        named.append(message)
    return named
