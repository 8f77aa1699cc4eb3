"""From a file's metadata to its architecture, and the config that it stands for."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from einloom._formats.config import Settings
from einloom._formats.gguf.architectures.base import GgufArchitecture, KeyValues, TensorList
from einloom._formats.gguf.architectures.gemma3 import Gemma3File
from einloom._formats.gguf.architectures.gemma4 import Gemma4File
from einloom._formats.gguf.architectures.gpt_oss import GptOssFile
from einloom._formats.gguf.architectures.granite import GraniteFile, GraniteMoeFile
from einloom._formats.gguf.architectures.lfm2 import Lfm2File
from einloom._formats.gguf.architectures.llama import LlamaFile, Mistral3File, SmolLm3File
from einloom._formats.gguf.architectures.phi3 import Phi3File
from einloom._formats.gguf.architectures.qwen import Qwen2File, Qwen3File, Qwen3MoeFile
from einloom._formats.gguf.architectures.qwen35 import Qwen35File, Qwen35MoeFile

_KINDS: tuple[type[GgufArchitecture], ...] = (
    LlamaFile, Mistral3File, Qwen2File, Qwen3File, Qwen3MoeFile, Qwen35File, Qwen35MoeFile, Gemma3File, Gemma4File,
    GptOssFile, Phi3File, SmolLm3File, GraniteFile, GraniteMoeFile, Lfm2File,
)  # fmt: skip
ARCHITECTURES = {kind.name: kind for kind in _KINDS}

_OF_OTHER_MODALITIES = ("vision.", "audio.", "mm.")
_ROTATED_WEIGHTS = "prism.hadamard."


class _NotedKeys(dict[str, Any]):
    """Remembers which keys were looked at, so that no architecture has to list them again."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        super().__init__(values)
        self.asked: set[str] = set()

    def get(self, key: str, default: Any = None) -> Any:
        self.asked.add(key)
        return super().get(key, default)


def read_file_config(metadata: Settings, tensors: TensorList) -> tuple[GgufArchitecture, KeyValues]:
    """A key of the architecture that it does not know may change the mathematics, and is refused."""
    name = metadata.text("general.architecture")
    metadata.allow_only("general.architecture", *ARCHITECTURES)
    for key in metadata.values:
        if key.startswith(_ROTATED_WEIGHTS):
            metadata.unsupported(key, "use a file without it")
    prefix = f"{name}."
    own = _NotedKeys({key[len(prefix) :]: value for key, value in metadata.values.items() if key.startswith(prefix)})
    architecture = ARCHITECTURES[name](Settings(own, metadata._origin, prefix))
    config = architecture.config(tensors)
    for key, value in own.items():
        if value and not (
            key in own.asked or key in architecture.harmless_keys or key.startswith(_OF_OTHER_MODALITIES)
        ):
            architecture.keys.unsupported(key, "use a file without it")
    return architecture, config
