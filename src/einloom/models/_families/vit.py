"""The Vision Transformer: an encoder over an image's patches, with a class token in front."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import einloom as el
from einloom import Tensor, nn
from einloom._formats.config import Settings
from einloom.models._architecture.encoder import Encoder, read_encoder_fields
from einloom.models._architecture.layers import Weights, linear, updated_weight
from einloom.models._architecture.lora import Layer, ParamShape


@dataclass(frozen=True)
class Vit(Encoder):
    ROOT = "vit."
    BLOCKS = "vit.encoder.layer"
    PROJECTIONS = "attention.attention"
    OTHER_HEADS = ("pooler.", "decoder.", "embeddings.mask_token")
    RENAMINGS = (
        ("encoder.layer", "layers"),
        ("attention.attention.query", "attention.q_proj"),
        ("attention.attention.key", "attention.k_proj"),
        ("attention.attention.value", "attention.v_proj"),
        ("attention.output.dense", "attention.o_proj"),
        ("intermediate.dense", "mlp.fc1"),
        ("output.dense", "mlp.fc2"),
    )

    channels: int
    image: tuple[int, int]
    patch: tuple[int, int]
    classes: int  # 0 without a classifier

    def hidden_states(self, params: Mapping[str, Tensor], pixels: Tensor) -> Tensor:
        p = self.weights(params)
        return self.norm(p / "vit.layernorm", self._blocks(p, pixels))

    def logits(self, params: Mapping[str, Tensor], pixels: Tensor) -> Tensor:
        p = self.weights(params)
        return linear(p / "classifier", self.norm(p / "vit.layernorm", self._blocks(p, pixels)[{"seq": 0}]), "embed")

    def _blocks(self, root: Weights, pixels: Tensor) -> Tensor:
        x = self._embed_patches(root / "vit.embeddings", pixels)
        for layer in range(self.layers):
            p = root / self.BLOCKS / layer
            x = x + self.attention(p, self.norm(p / "layernorm_before", x))
            x = x + self.feed_forward(p, self.norm(p / "layernorm_after", x))
        return x

    def _embed_patches(self, p: Weights, pixels: Tensor) -> Tensor:
        projection, images = p / "patch_embeddings.projection", pixels.transpose("batch", "height", "width", "channel")
        patches = nn.conv2d(images, updated_weight(projection), projection["bias"], stride=self.patch)
        patches = patches.merge_axes(("height", "width"), "seq")
        first = p["cls_token"][{"one": 0}].astype(patches.dtype).expand(batch=pixels.sizes["batch"])
        return (
            el.concat([first.transpose("batch", "seq", "embed"), patches], "seq") + p["position_embeddings"][{"one": 0}]
        )

    def block_norms(self) -> Iterator[ParamShape]:
        return self.layer_norms("layernorm_before", "layernorm_after")

    def outer_layers(self) -> tuple[list[Layer], list[Layer]]:
        head = Layer("classifier", "output", {"label": self.classes}, {"embed": self.embed}, bias=True, in_block=False)
        return [], [head] if self.classes else []

    def plain_layers(self) -> list[Layer]:
        name, embed = "vit.embeddings.patch_embeddings.projection", {"embed": self.embed}
        window = {"channel": self.channels, "patch_height": self.patch[0], "patch_width": self.patch[1]}
        return [Layer(name, "patch_embd", embed, window, bias=True, in_block=False)]

    def outer_shapes(self) -> Iterator[ParamShape]:
        embed = {"embed": self.embed}
        yield "vit.embeddings.cls_token", {"one": 1, "seq": 1, **embed}
        yield "vit.embeddings.position_embeddings", {"one": 1, "seq": self.context_length, **embed}
        for layer in self.plain_layers():
            yield from layer.shapes()
        yield from self.layer_norms("vit.layernorm")

    @property
    def resizable_weights(self) -> tuple[str, ...]:
        return ("classifier.weight",)

    @property
    def resizable_rows(self) -> int:
        return self.classes

    def resized(self, rows: int) -> Vit:
        return replace(self, classes=rows)

    def size_settings(self) -> dict[str, Any]:
        """An adapter does not name its labels, and the base model's no longer apply."""
        labels = [f"LABEL_{number}" for number in range(self.classes)]
        return {
            "architectures": ["ViTForImageClassification"],
            "num_labels": self.classes,
            "id2label": {str(number): label for number, label in enumerate(labels)},
            "label2id": {label: number for number, label in enumerate(labels)},
        }


def read_vit(config: Settings) -> Vit:
    image, patch = config.height_and_width("image_size", 224), config.height_and_width("patch_size", 16)
    if image[0] < patch[0] or image[1] < patch[1]:
        config.invalid("patch_size", "no larger than image_size")
    names = config.texts("architectures")
    classifies = not names or any(name.endswith("ForImageClassification") for name in names)
    return Vit(
        **read_encoder_fields(config),
        qkv_bias=config.flag("qkv_bias", True),
        context_length=(image[0] // patch[0]) * (image[1] // patch[1]) + 1,
        channels=config.size("num_channels", 3),
        image=image,
        patch=patch,
        classes=(len(config.section("id2label").values) or config.size("num_labels", 2)) if classifies else 0,
    )
