"""sentence-transformers' Dense module: a layer on a text's pooled vector, with its weights in a file of its own."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

import einloom as el
from einloom import Tensor
from einloom._errors import CheckpointError
from einloom._formats import file_names
from einloom._formats.checkpoint import Checkpoint
from einloom._formats.safetensors import read_tensor_bytes
from einloom._tensor.borrowing import adopt
from einloom._transforms.jit import Jitted
from einloom.models._packs import PACK_TOKENS
from einloom.models._params import stored_weight
from einloom.models._sentence_modules import ListedModule, module_file
from einloom.models._torch_activations import read_torch_activation


class DenseModule:
    def __init__(self, checkpoint: Checkpoint, module: ListedModule, inputs: int) -> None:
        config = checkpoint.settings(module_file(checkpoint, module, file_names.CONFIG))
        for key in ("module_input_name", "module_output_name"):
            config.allow_only(key, "sentence_embedding")
        if config.size("in_features") != inputs:
            config.invalid("in_features", f"the {inputs} numbers that the module before it gives")
        self.width = config.size("out_features")
        self._activation = read_torch_activation(config, "activation_function", "Tanh")
        self._has_residual = config.flag("use_residual", False)

        matrix = {"output": self.width, "input": inputs}
        shapes = {"linear.weight": matrix}
        if config.flag("bias", True):
            shapes["linear.bias"] = {"output": self.width}
        if self._has_residual and self.width != inputs:
            shapes["residual.weight"] = matrix
        self.file = module_file(checkpoint, module, file_names.WEIGHTS)
        self.weights = _read_weights(checkpoint, self.file, shapes)
        self._compiled = Jitted(self.apply, bounds={"text": PACK_TOKENS}, device="cpu")

    def __call__(self, vectors: NDArray[np.float32]) -> NDArray[np.float32]:
        result: Tensor = self._compiled(self.weights, adopt(np.ascontiguousarray(vectors), names=("text", "input")))
        return result.numpy()

    def apply(self, weights: dict[str, Tensor], x: Tensor) -> Tensor:
        y = el.contract(x, weights["linear.weight"], "input")
        y = self._activation(y + weights["linear.bias"] if "linear.bias" in weights else y)
        if "residual.weight" in weights:
            return y + el.contract(x, weights["residual.weight"], "input")
        return y + x.rename(input="output") if self._has_residual else y


def _read_weights(checkpoint: Checkpoint, file: str, shapes: dict[str, dict[str, int]]) -> dict[str, Tensor]:
    path = checkpoint.path_of(file)
    stored = read_tensor_bytes(checkpoint.documents[file], path).tensors
    if stored.keys() != shapes.keys():
        raise CheckpointError(
            f"{path} has the tensors {sorted(stored)!r:.200}, but its config calls for {list(shapes)}"
        )
    way_out = "fetch the checkpoint again"
    return {name: stored_weight(stored[name], axes, "its config", way_out) for name, axes in shapes.items()}
