"""The object that `load` returns for a language model with sentence-transformers' files, such as Qwen3-Embedding."""

from __future__ import annotations

from einloom._errors import CheckpointError
from einloom.models._architecture.decoder import Decoder
from einloom.models._language_model import LanguageModel
from einloom.models._score_settings import ScoreSettings, read_score_settings
from einloom.models._sentence_modules import RERANKER, pipeline_type
from einloom.models._whole_texts import WholeTextModel


class ReadingDecoder(WholeTextModel[Decoder], LanguageModel):
    def _compile(self) -> None:
        LanguageModel._compile(self)
        self._compile_packs()

    def _read_scoring(self) -> ScoreSettings:
        if pipeline_type(self._checkpoint) != RERANKER:
            raise CheckpointError(f"{self._checkpoint.source} has no head to rerank with: its modules embed texts")
        return read_score_settings(self._checkpoint, self._architecture.vocab)
