"""Training embeddings on pairs, with the other texts of a batch for negatives.

That loss is no sum over packs, since each vector meets all the others. A batch that is one pack is differentiated as a
whole. Any other is embedded first, and the slope of the loss along each vector is worked out. Each pack then runs
again, and has the gradient of `vectors . slopes`. So memory is that of one pack, for the price of a forward pass.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain, repeat
from typing import Any, NamedTuple

import numpy as np

import einloom as el
from einloom import Tensor
from einloom._engine.stepper import Params
from einloom._tensor.borrowing import adopt
from einloom._training.data.text_pairs import TextPair
from einloom._training.encoders.pipeline import (
    dense_params,
    dense_weights,
    sides_of,
    trainable_embedder,
    with_dense_files,
)
from einloom._training.encoders.pooled import (
    LARGEST_PACK,
    PackedTexts,
    fits_one_pack,
    in_packs,
    pack_bounds,
    packed,
    pooled_states,
)
from einloom._training.encoders.ranking import Choices, Contest, Ranker, ranking_loss
from einloom._training.objective import Loss, Objective, Occasion, StepWork
from einloom._training.settings import RunSettings
from einloom._training.sharing import own_share
from einloom.models._packs import TextPack
from einloom.models._pooling import Floats
from einloom.models._text_encoder import TextEncoder
from einloom.models._whole_texts import WholeTextModel


class _WholeBatch(NamedTuple):
    texts: PackedTexts
    choices: Choices


class _PartOfBatch(NamedTuple):
    texts: PackedTexts
    slopes: Tensor  # [text, embed]
    loss: Loss  # of the batch for one of its packs, and zero for the others


class Contrasting(Objective[TextEncoder, TextPair]):
    def __init__(self, model: WholeTextModel[Any], settings: RunSettings) -> None:
        embedder = trainable_embedder(model, settings)
        self._encoder, self._sentences, self._ranker = embedder._architecture, embedder._sentences, Ranker()
        self._dense = {name: x for module in self._sentences.dense for name, x in dense_params(module).items()}
        super().__init__(embedder._with_params(embedder._params | self._dense), settings)
        self._unpooled = [side.skipped for side in sides_of(embedder)]

    @property
    def trained_names(self) -> frozenset[str]:
        """Dense modules are trained whole, also under LoRA, as in sentence-transformers."""
        return super().trained_names | frozenset(self._dense)

    @property
    def decayed_names(self) -> set[str]:
        return super().decayed_names | {name for name, weight in self._dense.items() if weight.ndim > 1}

    @property
    def bounds(self) -> dict[str, int]:
        return pack_bounds(self._encoder) | {"anchor": LARGEST_PACK, "candidate": LARGEST_PACK}

    def work(self, examples: Sequence[TextPair], occasion: Occasion) -> StepWork:
        size = self.settings.batch_size
        contests = (Contest(examples[start : start + size]) for start in range(0, len(examples), size))
        return StepWork([batch for contest in contests for batch in self._batches(contest, occasion)], len(examples))

    def loss(self, params: Params, batch: _WholeBatch | _PartOfBatch | Loss) -> Loss:
        if isinstance(batch, Loss):
            return batch
        vectors = self._vectors(params, batch.texts)
        if isinstance(batch, _WholeBatch):
            return ranking_loss(vectors, batch.choices)
        pull = (vectors * batch.slopes).sum()
        return batch.loss._replace(total=batch.loss.total + (pull - el.stop_gradient(pull)))

    def tuned(self, params: Params) -> TextEncoder:
        return with_dense_files(self.model, params)

    def _batches(self, contest: Contest, occasion: Occasion) -> Sequence[_WholeBatch | _PartOfBatch | Loss]:
        """This replica's."""
        texts, replicas = contest.texts, occasion.replicas
        if replicas.count == 1 and fits_one_pack(texts, self._encoder):
            whole = self._packed(contest, range(len(texts)), occasion.step)
            return [_WholeBatch(whole, contest.choices(range(contest.anchors)))]

        own = own_share(range(len(texts)), lambda number: len(texts[number].ids), replicas)
        groups = list(in_packs(own, texts.__getitem__, self._encoder))
        packs = [self._packed(contest, numbers, occasion.step) for numbers in groups]
        embedded = [occasion.weights.apply(self._vectors, pack).numpy() for pack in packs]
        shares = replicas.exchange("shares its vectors", list(zip(groups, embedded)))
        loss, slopes = self._ranker(contest, _in_order([part for share in shares for part in share]))

        reports = replicas.index == 0  # which always has a text, since it is given the first one
        if occasion.step is None:
            return [loss] if reports else []
        nothing = el.tree.map(el.zeros_like, loss)
        losses = chain([loss] if reports else [], repeat(nothing))
        return [
            _PartOfBatch(pack, adopt(slopes[numbers], ("text", "embed")), its_loss)
            for numbers, pack, its_loss in zip(groups, packs, losses)
        ]

    def _packed(self, contest: Contest, numbers: Sequence[int], step: int | None) -> PackedTexts:
        pack = TextPack([contest.texts[number] for number in numbers])
        of_anchors, of_others = self._unpooled
        firsts = pack.starts + np.where(np.array(numbers) < contest.anchors, of_anchors, of_others)
        return packed(pack, firsts, pack.last_tokens(), self._encoder, self.settings, step)

    def _vectors(self, params: Params, texts: PackedTexts) -> Tensor:
        """[text, embed]. A Normalize module would change no cosine."""
        of_encoder = {name: weight for name, weight in params.items() if name not in self._dense}
        vectors = pooled_states(self._encoder, self.settings, of_encoder, texts, self._sentences.modes)
        for module in self._sentences.dense:
            vectors = module.apply(dense_weights(module, params), vectors.rename(embed="input")).rename(output="embed")
        return vectors.transpose("text", "embed")


def _in_order(parts: Sequence[tuple[list[int], Floats]]) -> Floats:
    """Each part has the numbers of some texts, and their vectors."""
    numbers, vectors = (np.concatenate(column) for column in zip(*parts))
    ordered: Floats = vectors[np.argsort(numbers)]
    return ordered
