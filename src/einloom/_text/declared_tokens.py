"""The tokens that the files beside tokenizer.json name or add, in Transformers' order of precedence."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from einloom._formats import file_names
from einloom._formats.checkpoint import Checkpoint
from einloom._formats.config import Settings
from einloom._records import record

# Tokens that the vocabulary lacks get their ids in this order.
_USUAL_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_EXTRA, _OLDER_EXTRA = "extra_special_tokens", "additional_special_tokens"
_LISTED = "added_tokens_decoder"


@record
class DeclaredToken:
    """The arguments of the library's AddedToken."""

    content: str
    special: bool = True
    normalized: bool | None = None  # whether it is looked for in the normalised text; by default, unless special
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False

    @classmethod
    def of(cls, token: Any) -> DeclaredToken:
        return cls(token.content, token.special, token.normalized, token.single_word, token.lstrip, token.rstrip)

    def spelt_out(self) -> DeclaredToken:
        return replace(self, normalized=not self.special) if self.normalized is None else self

    def for_the_library(self) -> Any:
        import tokenizers

        return tokenizers.AddedToken(**vars(self.spelt_out()))


@record
class DeclaredTokens:
    named: dict[str, DeclaredToken]  # by role
    extra: list[DeclaredToken]  # special, but with no role
    listed: dict[int, DeclaredToken]  # by the id that a file gives, which decides only their order
    lists_all: bool  # or else those of tokenizer.json belong to the list


def read_declared_tokens(checkpoint: Checkpoint, defaults: Mapping[str, str | None]) -> DeclaredTokens:
    settings = checkpoint.settings(file_names.TOKENIZER_CONFIG)
    lists_all = _LISTED in settings
    # That list replaced the two older files. Without it, they have the last word.
    older = Settings({}, "") if lists_all else checkpoint.settings(file_names.SPECIAL_TOKENS)
    named, extra = _named(settings, older), _extra(settings, older)
    listed = _listed(settings) if lists_all else _listed_in_older_file(checkpoint, settings, older, extra or [])
    if extra is None:
        extra = _older_extra(settings, older)
    fallbacks = {role: DeclaredToken(text) if text else None for role, text in defaults.items()}
    by_role = dict.fromkeys(_USUAL_ROLES) | fallbacks | named
    return DeclaredTokens({role: token for role, token in by_role.items() if token}, extra, listed, lists_all)


def _named(settings: Settings, older: Settings) -> dict[str, DeclaredToken | None]:
    """A null takes a role from the token that would have had it."""
    named: dict[str, DeclaredToken | None] = {}
    own_roles = {}
    for key, value in settings.values.items():
        if key in _USUAL_ROLES:
            named[key] = _token_or_none(settings, key)
        elif key.endswith("_token") and isinstance(value, str):
            own_roles[key] = _token(settings, key)
        elif key.endswith("_token") and isinstance(value, dict) and value.get("__type") == "AddedToken":
            named[key] = _token(settings, key)
    for key, value in older.values.items():
        if key in _USUAL_ROLES or (key.endswith("_token") and isinstance(value, str | dict)):
            token = _token_or_none(older, key)
            named[key] = token and replace(token, special=True)
    # A model's own roles, given as plain text or under extra_special_tokens, outrank all of those.
    if settings.values.get(_EXTRA):
        own_roles |= _token_table(settings, _EXTRA)
    own_roles = own_roles or _token_table(settings, "model_specific_special_tokens")
    return named | own_roles | _token_table(older, _EXTRA)


def _extra(settings: Settings, older: Settings) -> list[DeclaredToken] | None:
    """None where a table of roles has the list's place, or nothing has. Then the older key counts."""
    if isinstance(older.values.get(_EXTRA), dict):
        return None
    key = _OLDER_EXTRA if _OLDER_EXTRA in settings.values and not settings.values.get(_EXTRA) else _EXTRA
    has_list = key in settings.values and not isinstance(settings.values[key], dict)
    if not has_list and _EXTRA not in older.values:
        return None
    return (_token_list(settings, key) if has_list else []) + _token_list(older, _EXTRA)


def _older_extra(settings: Settings, older: Settings) -> list[DeclaredToken]:
    if _OLDER_EXTRA in older.values:
        return _token_list(older, _OLDER_EXTRA)
    # Without the newer key beside it, this list has stood in for that one and been displaced with it.
    return _token_list(settings, _OLDER_EXTRA) if settings.values.get(_EXTRA) else []


def _listed(settings: Settings) -> dict[int, DeclaredToken]:
    table = settings.section(_LISTED)
    if not all(key.isdecimal() and len(key) <= 10 for key in table.values):
        settings.invalid(_LISTED, "an object whose keys are token ids")
    return {int(key): _token(table, key) for key in table.values}


def _listed_in_older_file(
    checkpoint: Checkpoint, settings: Settings, older: Settings, extra: list[DeclaredToken]
) -> dict[int, DeclaredToken]:
    """added_tokens.json has no flags, so they follow from what the other files call special."""
    special = {token.content for token in extra}
    for role in _USUAL_ROLES:
        if role in older:
            special.add(_token(older, role).content)
        elif role not in older.values and isinstance(settings.values.get(role), str):
            special.add(settings.text(role))
    ids = checkpoint.settings(file_names.ADDED_TOKENS)
    listed = {}
    for text, number in ids.values.items():
        if type(number) is not int:
            ids.invalid(text, "a token id")
        listed[number] = DeclaredToken(text, special=text in special, normalized=text not in special)
    return listed


def _token_table(settings: Settings, key: str) -> dict[str, DeclaredToken]:
    if not isinstance(settings.values.get(key), dict):
        return {}
    table = settings.section(key)
    return {role: _token(table, role) for role in table.values if role in table}


def _token_list(settings: Settings, key: str) -> list[DeclaredToken]:
    entries = settings.values.get(key) or []
    if not isinstance(entries, list) or not all(isinstance(entry, str | dict) for entry in entries):
        settings.invalid(key, "a list of tokens")
    # Each stands in for the list, so that an error names the file and the key.
    return [_token(Settings({key: entry}, settings._origin), key, special=_is_untyped(entry)) for entry in entries]


def _is_untyped(entry: object) -> bool:
    """As special_tokens_map.json writes a token, which leaves out that it is special."""
    return isinstance(entry, dict) and "__type" not in entry


def _token_or_none(settings: Settings, key: str) -> DeclaredToken | None:
    return _token(settings, key) if key in settings else None


def _token(settings: Settings, key: str, special: bool = False) -> DeclaredToken:
    if not isinstance(settings.values[key], dict):
        return DeclaredToken(settings.text(key))
    entry = settings.section(key)
    return DeclaredToken(
        entry.text("content"),
        special=entry.flag("special", special),
        normalized=entry.flag("normalized", True) if "normalized" in entry else None,
        single_word=entry.flag("single_word", False),
        lstrip=entry.flag("lstrip", False),
        rstrip=entry.flag("rstrip", False),
    )
