"""Answers whose tokens are given instead of predicted."""

from einloom._engine.answer import Answer
from einloom._engine.options import Options


def completed(prompt, tokenizer, ids, eos_ids=(), **options):
    """If no token ends it, it ends as at EOS."""
    answer = Answer(prompt, Options(**{"max_tokens": 10**9} | options), tokenizer, eos_ids, 10**9)
    for token in ids:
        if answer.finish_reason is None:
            answer.accept(token)
    if answer.finish_reason is None:
        answer.finish()
    return answer.completion()


def answered(model, messages, ids, tools=None, template_args=None, tool_choice="auto", **options):
    """What `generate` would give if the model wrote these ids, or this text."""
    prompts = model._prompts
    prompt = prompts.encode(messages, tools, template_args, tool_choice=tool_choice)
    ids = model.tokenizer.encode(ids, add_special_tokens=False) if isinstance(ids, str) else ids
    return completed(prompt, model.tokenizer, ids, prompts.stop_tokens.of_chat, **options)


def parts(completion):
    return completion.reasoning, completion.content, completion.tool_calls


def call(name, /, **arguments):
    return {"name": name, "arguments": arguments}
