"""Taking the head off a model, and making its adapter one for another task."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import fields, replace
from typing import Any

from einloom._formats.checkpoint import Checkpoint
from einloom._formats.documents import Documents
from einloom._formats.peft import CLASSIFIES, EMBEDS, PREFIX
from einloom.models._adapter import Adapter
from einloom.models._adapter_config import AdapterConfig
from einloom.models._architecture.base import Architecture
from einloom.models._architecture.encoder import Encoder
from einloom.models._architecture.naming import ends_with
from einloom.models._params import Mapped
from einloom.models._text_encoder import TextEncoder
from einloom.models._whole_texts import WholeTextModel

# Transformers gives several encoders a "pooler.dense", which PEFT would adapt along with the blocks' layers so named.
_AMBIGUOUS_TARGET = "dense"


def body_of(model: WholeTextModel[Any], checkpoint: Checkpoint) -> TextEncoder:
    """What gives the hidden states, with the share of any adapter that acts on them."""
    whole = model._architecture
    inventory = Encoder.of(whole.family).resized(whole.vocab).inventory
    updates = {name: update for name, update in whole.updates.items() if update.layer.weight in inventory.parts}
    held_alike = {field.name: getattr(whole, field.name) for field in fields(Architecture)}
    body = replace(Encoder(**held_alike), inventory=inventory, updates=updates)
    params = {name: model._params[name] for name, _ in body.param_shapes()}
    adapter = model._adapter and _without_heads(model._adapter, body)
    mapped = Mapped(body, params, model._stored_names, model._other_heads)
    return TextEncoder._made_from(model, adapter, checkpoint, mapped)


def for_task(adapter: Adapter, encoder: Encoder, documents: Documents) -> Adapter:
    """With the names that PEFT looks for in this encoder's class, and with all of its classifier, if it has one."""
    naming, root = encoder.own_naming, encoder.family.root
    head = [name for name, _ in encoder.head.shapes()]
    weights = [name for name, _ in encoder.inventory.shapes()]

    def key_of(name: str) -> str:
        return PREFIX + naming(name.removeprefix(PREFIX))

    given = adapter.config.settings
    recorded = {key: value for key, value in adapter.written_config.items() if key == "lora_dropout"}
    of_body = [adapter.config.naming(name) for name in weights if name not in head]
    whole = [module for module in given.texts("modules_to_save") if _holds_any(module, of_body)]
    whole += dict.fromkeys(name.removeprefix(root).partition(".")[0] for name in head)
    settings = given.with_values(task_type=CLASSIFIES if head else EMBEDS, modules_to_save=whole or None, **recorded)
    values = AdapterConfig(settings, adapter.config.naming).values_for(naming, encoder.adaptable_layers(), weights)
    if isinstance(targets := values.get("target_modules"), list):
        values["target_modules"] = _narrowed(targets, [naming(layer) for layer in encoder.updates])
    return Adapter(
        config=AdapterConfig(given.with_values(**values), naming),
        written_config=values,
        param_names={key_of(key): name for key, name in adapter.param_names.items()} | {key_of(x): x for x in head},
        carried={key_of(key): tensor for key, tensor in adapter.carried.items()},
        documents=documents,
    )


def _without_heads(adapter: Adapter, body: Encoder) -> Adapter | None:
    def is_of_body(key: str) -> bool:
        return not body.names.is_of_another_head(key.removeprefix(PREFIX))

    trained = {key: name for key, name in adapter.param_names.items() if is_of_body(key)}
    carried = {key: tensor for key, tensor in adapter.carried.items() if is_of_body(key)}
    return replace(adapter, param_names=trained, carried=carried) if trained else None


def _holds_any(module: str, weights: Iterable[str]) -> bool:
    return any(f"{module}." in name for name in weights)


def _narrowed(targets: list[str], adapted: list[str]) -> list[str]:
    """Targets that name the adapted layers and no others."""
    narrowed = set()
    for target in targets:
        for name in (name for name in adapted if ends_with(name, target)):
            narrowed.add(".".join(name.split(".")[-2:]) if target == _AMBIGUOUS_TARGET else target)
    return sorted(narrowed)
