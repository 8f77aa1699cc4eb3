"""What to type instead, after a slip or a habit from llama.cpp or Ollama. Imported only for a usage error."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import click

_MODEL = (
    "MODEL is a GGUF file, a folder or a Hugging Face id, such as HuggingFaceTB/SmolLM2-135M-Instruct, "
    "or owner/name:Q4_K_M for a GGUF file there."
)
_RUNNING = "Use `einloom chat MODEL`, or `einloom generate MODEL PROMPT` for one answer."
_COMMAND_FIRST = f"A command comes first. {_RUNNING}"


def _by_spelling(table: Mapping[str, str]) -> dict[str, str]:
    return {spelling: value for spellings, value in table.items() for spelling in spellings.split()}


COMMANDS = _by_spelling(
    {
        "run cli completion": _RUNNING,
        "server start": "Use `einloom serve MODEL`.",
        "pull download": "A Hugging Face id is downloaded when it is first used, as by `einloom chat owner/name`.",
        "list ls rm": "Downloaded models are in Hugging Face's cache: see `hf cache ls` and `hf cache rm`.",
        "ps stop": "Nothing runs in the background: a model is loaded for as long as its command runs.",
        "create quantize quantise export": "Use `einloom convert MODEL --out FILE.gguf --quantize q4_k_m`.",
        "show": "`einloom plan MODEL --shards 1` shows a model's layers and memory.",
        "train": "Use `einloom finetune MODEL --data PATH --out DIR`.",
        "perplexity": "Use `einloom eval MODEL --data PATH`.",
        "bench": "`einloom generate` reports its speed, and `einloom inspect MODEL` that of each kernel.",
        "help": "Use `einloom --help`, or `einloom COMMAND --help`.",
        "version": "Use `einloom --version`.",
    }
)

# Each counts only for a command that has the flag which it gives.
OUR_FLAGS = _by_spelling(
    {
        "-n --predict --n-predict --num-predict --max-new-tokens": "--max-tokens N",
        "-c --ctx-size --num-ctx": "--context N",
        "-t": "--threads N",
        "-s": "--seed N",
        "--temp": "--temperature T",
        "--repeat-penalty": "--repetition-penalty X",
        "-l": "--logit-bias JSON",
        "-r --reverse-prompt": "--stop TEXT",
        "-sys --system-prompt": "--system TEXT",
        "-no-cnv --no-conversation": "--raw",
        "-j --json-schema -jf --json-schema-file --format": "--schema FILE",
        "--grammar --grammar-file": "--schema FILE or --regex PATTERN",
        "--chat-template-file": "--chat-template FILE",
        "--chat-template-kwargs": "--template-args JSON",
        "-rea --reasoning --think": "--template-args '{\"enable_thinking\": false}', or true",
        "-ngl --gpu-layers --n-gpu-layers -dev": "--device cuda or mlx, which takes the whole model",
        "-md --model-draft --spec-draft-model": "--draft MODEL",
        "-cram --cache-ram": "--cache-size BYTES",
        "--lora": "--adapter DIR to load an adapter, which is a folder in PEFT's format",
        "-a": "--alias NAME",
        "--cors-origins": "--cors ORIGIN",
        "-o --outfile --output": "--out",
        "-q --outtype": "--quantize FORMAT",
    }
)

# For the commands that generate. To `finetune`, -b would mean something else.
WITHOUT_A_FLAG = _by_spelling(
    {
        "-p --prompt": "The prompt is an argument: `einloom generate MODEL PROMPT`.",
        "-f --file": "Pipe the prompt: `einloom generate MODEL < FILE`.",
        "-i --interactive -cnv --conversation -st --single-turn": _RUNNING,
        "-b --batch-size -ub --ubatch-size -np --parallel -cb --cont-batching -fa --flash-attn --jinja "
        "--embedding --embeddings --rerank --reranking --metrics": "Leave it out: einloom needs no such setting.",
    }
)
_GENERATING = ("generate", "chat", "serve")
MODEL_FLAGS = ("-m", "--model", "-hf", "-hfr", "--hf-repo", "-hff", "--hf-file")


def with_advice(error: click.UsageError, typed: Sequence[str]) -> click.UsageError:
    """The same error, unless there is more to say. `typed` is the whole command line."""
    if (context := error.ctx) is None:
        return error
    if isinstance(error, click.NoSuchOption):
        # Click's own guesses go by letters, and would offer --help for --temp.
        message = _for_flag(_as_typed(error.option_name, typed), context.command)
    else:
        advice = _for_words(error, context.command)
        message = advice and f"{error.format_message().removesuffix('.')}. {advice}"
    return click.UsageError(message, context) if message else error


def _as_typed(refused: str, typed: Sequence[str]) -> str:
    """Click reads -ngl as -n, -g and -l, and names the first that it does not know, which is any but -h."""
    if refused.startswith("--"):
        return refused
    return next((word for word in typed if word.replace("-h", "-", 1).startswith(refused)), refused)


def _for_flag(word: str, command: click.Command) -> str | None:
    flag = word.partition("=")[0]
    if any(character.isspace() for character in flag):
        return f"{word!r:.80} was taken for an option. Put -- before a text that starts with a dash."
    if advice := _in_place_of(flag, command):
        return f"No such option {flag!r}. {advice}"
    return None if flag.startswith("--") else f"No such option {flag!r:.80}."


def _in_place_of(flag: str, command: click.Command) -> str | None:
    if isinstance(command, click.Group):
        return _COMMAND_FIRST if flag in (*MODEL_FLAGS, *OUR_FLAGS, *WITHOUT_A_FLAG) else None
    if flag in MODEL_FLAGS and any(map(_is_the_model, command.params)):
        return f"The model is the first argument, with no flag. {_MODEL}"
    if flag in OUR_FLAGS and any(OUR_FLAGS[flag].split()[0] in parameter.opts for parameter in command.params):
        return f"Use {OUR_FLAGS[flag]}."
    return WITHOUT_A_FLAG.get(flag) if command.name in _GENERATING else None


def _for_words(error: click.UsageError, command: click.Command) -> str | None:
    if isinstance(error, click.NoSuchCommand):
        is_a_model = "/" in error.command_name or error.command_name.lower().endswith(".gguf")
        return _COMMAND_FIRST if is_a_model else COMMANDS.get(error.command_name)
    if isinstance(error, click.MissingParameter):
        return _MODEL if error.param is not None and _is_the_model(error.param) else None
    if error.message.startswith("Got unexpected extra argument"):
        return {"generate": "Put the prompt in quotes.", "chat": _RUNNING}.get(command.name or "")
    return None


def _is_the_model(parameter: click.Parameter) -> bool:
    return parameter.name in ("model", "models")
