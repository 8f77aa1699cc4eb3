"""The Vision Transformer: an encoder over an image's patches, with a class token in front."""

from __future__ import annotations

import einloom as el
from einloom import Tensor
from einloom.families import ImageFamily, Module, Settings
from einloom.models._families.bert_layers import BertLayers


class Vit(ImageFamily):
    root = "vit."
    unused = ("pooler.", "decoder.", "embeddings.mask_token")
    renamings = (
        ("encoder.layer", "layers"),
        ("attention.attention.query", "attention.q_proj"),
        ("attention.attention.key", "attention.k_proj"),
        ("attention.attention.value", "attention.v_proj"),
        ("attention.output.dense", "attention.o_proj"),
        ("intermediate.dense", "mlp.fc1"),
        ("output.dense", "mlp.fc2"),
    )

    def __init__(self, config: Settings) -> None:
        self.image_size = config.height_and_width("image_size", 224)
        self.patch = config.height_and_width("patch_size", 16)
        self.grid = [side // patch for side, patch in zip(self.image_size, self.patch)]
        if 0 in self.grid:
            config.invalid("patch_size", "no larger than image_size")
        self.layers = BertLayers(config, config.flag("qkv_bias", True))
        self.context_length = self.grid[0] * self.grid[1] + 1
        self.channels = config.size("num_channels", 3)
        names = config.texts("architectures")
        classifies = not names or any(name.endswith("ForImageClassification") for name in names)
        self.labels = (len(config.section("id2label").values) or config.size("num_labels", 2)) if classifies else 0

    def hidden_states(self, p: Module, pixels: Tensor) -> Tensor:
        layers, x = self.layers, self.embed_patches(p / "vit.embeddings", pixels)
        for layer in range(layers.count):
            block = p / "vit.encoder.layer" / layer
            x = x + layers.attention(block / "attention", layers.norm(block / "layernorm_before", x), "attention")
            x = x + layers.feed_forward(block, layers.norm(block / "layernorm_after", x))
        return layers.norm(p / "vit.layernorm", x)

    def head(self, p: Module, x: Tensor) -> Tensor:
        return p.linear("classifier", x[{"seq": 0}], self.layers.embed, {"label": self.labels}, bias=True)

    def embed_patches(self, p: Module, pixels: Tensor) -> Tensor:
        (rows, columns), (height, width), embed = self.grid, self.patch, self.layers.embed
        whole = pixels[{"height": slice(rows * height), "width": slice(columns * width)}]
        cut = whole.split_axis("height", row=rows, patch_height=height)
        cut = cut.split_axis("width", column=columns, patch_width=width)
        window = {"channel": self.channels, "patch_height": height, "patch_width": width}
        patches = cut.transpose("batch", "row", "column", *window).merge_axes(("row", "column"), "seq")
        x = p.linear("patch_embeddings.projection", patches, window, embed, bias=True, exact=True)

        first = p.weight("cls_token", {"one": 1, "seq": 1, **embed})[{"one": 0}].astype(x.dtype)
        first = first.expand(batch=pixels.sizes["batch"]).transpose("batch", "seq", "embed")
        placed = p.weight("position_embeddings", {"one": 1, "seq": self.context_length, **embed})[{"one": 0}]
        return el.concat([first, x], "seq") + placed
