"""The loss of picking each anchor's positive from all the candidates of a batch, by their vectors' cosines."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

import einloom as el
from einloom import Tensor, nn
from einloom._tensor.borrowing import adopt
from einloom._training.data.text_pairs import TextPair
from einloom._training.objective import Loss, along
from einloom._transforms.jit import Jitted
from einloom.models._pooling import Floats

SCALE = 20.0  # of the cosines, as in sentence-transformers
MOST_CANDIDATES = 1 << 20
_SMALLEST_SQUARE = 1e-24
_ANCHORS_AT_ONCE = 256  # so that memory grows with the batch, and not with its square


class Choices(NamedTuple):
    """Which of a batch's vectors are compared."""

    anchors: Tensor  # [anchor], a place along "text", like the next
    candidates: Tensor  # [candidate]
    positives: Tensor  # [anchor], a place along "candidate"
    is_left_out: Tensor  # [anchor, candidate]


class Contest:
    """A batch of pairs. Its texts are the anchors, and then the candidates: the positives, and all hard negatives."""

    def __init__(self, pairs: Sequence[TextPair]) -> None:
        self.anchors = len(pairs)
        self.texts = [pair.anchor for pair in pairs] + [pair.positive for pair in pairs]
        self.texts += [negative for pair in pairs for negative in pair.negatives]
        kinds: dict[tuple[int, ...], int] = {}
        # Texts are of one kind if they have the same tokens.
        self._kinds = np.array([kinds.setdefault(tuple(text.ids), len(kinds)) for text in self.texts])
        self._answers: defaultdict[int, list[int]] = defaultdict(list)
        for anchor, positive in zip(self._kinds[: self.anchors], self._kinds[self.anchors :]):
            self._answers[anchor].append(positive)

    def choices(self, anchors: range) -> Choices:
        """A text is no negative of an anchor if it is that anchor again, or a positive of it in any pair."""
        candidates = self._kinds[self.anchors :]
        is_left_out = np.stack([np.isin(candidates, [kind, *self._answers[kind]]) for kind in self._kinds[anchors]])
        is_left_out[range(len(anchors)), anchors] = False
        return Choices(
            anchors=along("anchor", anchors),
            candidates=along("candidate", range(self.anchors, len(self.texts))),
            positives=along("anchor", anchors),
            is_left_out=adopt(is_left_out, ("anchor", "candidate")),
        )


def ranking_loss(vectors: Tensor, choices: Choices) -> Loss:
    """From [text, embed]."""
    units = vectors / el.sqrt(el.maximum((vectors * vectors).sum("embed"), _SMALLEST_SQUARE))
    anchors, candidates = (el.take(units, places, axis="text") for places in (choices.anchors, choices.candidates))
    scores = el.where(choices.is_left_out, -np.inf, el.contract(anchors, candidates, "embed") * SCALE)
    is_right = scores.argmax("candidate") == choices.positives
    total = nn.cross_entropy(scores, choices.positives, axis="candidate", reduction="sum")
    return Loss(total, {"accuracy": is_right.astype("float32").sum()})


class Ranker:
    """Works out the loss of finished vectors. It is compiled, so that no bit depends on the number of threads."""

    def __init__(self) -> None:
        bounds = {"text": 2 * MOST_CANDIDATES, "anchor": _ANCHORS_AT_ONCE, "candidate": MOST_CANDIDATES}
        self._compiled = Jitted(_loss_and_slopes, bounds=bounds, device="cpu")

    def __call__(self, contest: Contest, vectors: Floats) -> tuple[Loss, Floats]:
        """The loss, and its slope along each number of the vectors."""
        named, losses, slopes = adopt(vectors, ("text", "embed")), [], np.zeros_like(vectors)
        for start in range(0, contest.anchors, _ANCHORS_AT_ONCE):
            anchors = range(start, min(start + _ANCHORS_AT_ONCE, contest.anchors))
            loss, more = self._compiled(named, contest.choices(anchors))
            losses.append(loss)
            slopes += more.numpy()
        return el.tree.map(lambda *parts: sum(parts), *losses), slopes


def _loss_and_slopes(vectors: Tensor, choices: Choices) -> tuple[Loss, Tensor]:
    def total(vectors: Tensor) -> tuple[Tensor, Loss]:
        loss = ranking_loss(vectors, choices)
        return loss.total, loss

    (_, loss), slopes = el.value_and_grad(total, has_aux=True)(vectors)
    return loss, slopes
