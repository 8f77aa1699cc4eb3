"""Training a classifier: the cross-entropy of each text's label."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from einloom import Tensor, nn
from einloom._engine.stepper import Params
from einloom._training.data.labelled_texts import LabelledText
from einloom._training.encoders.head import trainable_classifier
from einloom._training.encoders.labels import HeadLabels
from einloom._training.encoders.pooled import PackedTexts, in_packs, pack_bounds, packed, pooled_states
from einloom._training.objective import Loss, Objective, Occasion, StepWork, along
from einloom._training.settings import RunSettings
from einloom._training.sharing import own_share
from einloom.families._family import EncoderFamily
from einloom.models._packs import TextPack
from einloom.models._text_encoder import TextEncoder
from einloom.models._whole_texts import WholeTextModel


class LabelledPack(NamedTuple):
    texts: PackedTexts
    labels: Tensor  # [text]


class Classifying(Objective[TextEncoder, LabelledText]):
    def __init__(self, model: WholeTextModel[Any], settings: RunSettings, labels: HeadLabels) -> None:
        super().__init__(trainable_classifier(model, labels, settings), settings)
        self._encoder = self.model._architecture
        self._numbers = {name: number for number, name in enumerate(labels.names)}

    @property
    def bounds(self) -> dict[str, int]:
        return pack_bounds(self._encoder)

    def work(self, examples: Sequence[LabelledText], occasion: Occasion) -> StepWork:
        own = own_share(examples, lambda example: len(example.text.ids), occasion.replicas)
        packs = in_packs(own, lambda example: example.text, self._encoder)
        return StepWork([self._packed(pack, occasion.step) for pack in packs], len(examples))

    def loss(self, params: Params, batch: LabelledPack) -> Loss:
        family = self._encoder.family
        reads_mean = isinstance(family, EncoderFamily) and family.pooling == "mean"
        states = pooled_states(self._encoder, self.settings, params, batch.texts, ["mean" if reads_mean else "cls"])
        logits = self._encoder.head_logits(params, states.rename(text="seq")).rename(seq="text")
        is_right = logits.argmax("label") == batch.labels
        total = nn.cross_entropy(logits, batch.labels, axis="label", reduction="sum")
        return Loss(total, {"accuracy": is_right.astype("float32").sum()})

    def _packed(self, examples: Sequence[LabelledText], step: int | None) -> LabelledPack:
        pack = TextPack([example.text for example in examples])
        rows = self.model._rows_for_head(pack)
        firsts, lasts = (pack.starts, pack.last_tokens()) if rows is None else (rows, rows)
        texts = packed(pack, firsts, lasts, self._encoder, self.settings, step)
        return LabelledPack(texts, along("text", [self._numbers[example.label] for example in examples]))
