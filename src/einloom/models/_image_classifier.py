"""The object that `load` returns for a ViT."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray

import einloom as el
from einloom import Tensor, nn
from einloom._backends.device import Prepared
from einloom._engine.options import positive_count
from einloom._errors import CheckpointError, DTypeError, NotFiniteError, ShapeError
from einloom._formats import file_names
from einloom.families._family import ImageFamily
from einloom.models._architecture.image import ImageArchitecture
from einloom.models._images import ImageSource, Preprocessor, read_preprocessor
from einloom.models._labels import ANY_LABELS, ONE_LABEL, ranked_labels
from einloom.models._model import MAX_BATCH, Model

_AXES = ("batch", "channel", "height", "width")


class ImageClassifier(Model[ImageArchitecture]):
    _KIND = "an image model"
    _DOCUMENTS = (file_names.PREPROCESSOR,)
    _ADAPTER_TASKS = ()

    def _compile(self) -> None:
        self._logits = self._jit(self._architecture.logits, batch=MAX_BATCH)
        self._hidden_states = self._jit(self._architecture.hidden_states, batch=MAX_BATCH)

    def _sample_calls(self, tokens: int) -> Iterator[tuple[str, Prepared | None]]:
        pixels = self._named(np.zeros((1, self._family.channels, *self._family.image_size), np.float32))
        yield "an image", self._hidden_states.call((self._running_params, pixels), {})[1]

    def classify(self, image: ImageSource, top: int = 5) -> list[tuple[str, float]]:
        """The `top` likeliest labels of a path or a PIL image, each with its probability."""
        count, config = positive_count("top", top), self._checkpoint.settings(file_names.CONFIG)
        config.allow_only("problem_type", ONE_LABEL, ANY_LABELS)
        logits = self.logits(self.preprocess(image)[np.newaxis]).numpy()
        if not np.isfinite(logits).all():
            raise NotFiniteError(
                "the model's logits are not finite, so no label is likeliest; its weights or its adapter's "
                "hold NaN or infinity, or are so large that they overflow"
            )
        return ranked_labels(logits, config, count)[0]

    def preprocess(self, image: ImageSource) -> NDArray[np.float32]:
        """The pixels [channel, height, width] that the model takes, made as preprocessor_config.json says."""
        return self._preprocessor(image)

    def logits(self, pixels: Tensor | ArrayLike) -> Tensor:
        """From pixels [batch, channel, height, width] to [batch, label], compiled."""
        self._require_head()
        logits: Tensor = self._logits(self._running_params, self._named(pixels))
        return logits

    def hidden_states(self, pixels: Tensor | ArrayLike) -> Tensor:
        """The last layer, [batch, seq, embed]: the class token, and then the patches row by row."""
        states: Tensor = self._hidden_states(self._running_params, self._named(pixels))
        return states

    def apply(self, params: Mapping[str, Tensor], pixels: Tensor | ArrayLike) -> Tensor:
        """The logits, or without a classifier the hidden states, as a pure function of the weights."""
        vit = self._architecture
        return (vit.logits if vit.classes else vit.hidden_states)(self._traceable(params), self._named(pixels))

    def loss(self, params: Mapping[str, Tensor], pixels: Tensor | ArrayLike, labels: Tensor | ArrayLike) -> Tensor:
        """The mean cross-entropy for one integer label per image, pure too."""
        self._require_head()
        return nn.cross_entropy(self.apply(params, pixels).unnamed(), el.tensor(labels).unnamed())

    @property
    def _family(self) -> ImageFamily:
        return self._architecture.family

    @cached_property
    def _preprocessor(self) -> Preprocessor:
        return read_preprocessor(self._checkpoint, self._family.channels, self._family.image_size)

    def _require_head(self) -> None:
        if not self._architecture.classes:
            raise CheckpointError(
                f"{self._checkpoint.source} has no classifier; use hidden_states, or a ViTForImageClassification"
            )

    def _named(self, pixels: Tensor | ArrayLike) -> Tensor:
        tensor = pixels if isinstance(pixels, Tensor) else el.tensor(pixels)
        tensor = tensor.transpose(*_AXES) if set(tensor.names or ()) == set(_AXES) else tensor
        wanted = self._family.channels, *self._family.image_size
        if tensor.shape[1:] != wanted or tensor.shape[0] == 0:
            raise ShapeError(
                f"pixels must be [batch, channel={wanted[0]}, height={wanted[1]}, width={wanted[2]}], not of shape "
                f"{tensor.shape}; stack what model.preprocess gives"
            )
        if tensor.dtype.kind in "iub":
            raise DTypeError(f"pixels must be normalised floats, not {tensor.dtype}; model.preprocess makes them")
        return tensor.unnamed().named(*_AXES).astype("float32")
