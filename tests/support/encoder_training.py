"""Data for fine-tuning an encoder, a tiny BERT that needs no PyTorch, and the gradients of one step."""

import numpy as np
from safetensors.numpy import save_file
from tokenizers import processors

import einloom as el
from einloom._distributed.replicas import Replicas
from einloom._formats.config import Settings
from einloom._training.data.source import DataSource
from einloom._training.encoders.method import encoder_objective, read_for_encoder
from einloom._training.objective import Occasion
from einloom._training.settings import RunSettings
from einloom._training.step import Scorer
from einloom.models._model import detached
from einloom.models._registry import read_architecture
from tests.support.checkpoints import VOCAB, write_json
from tests.support.tokenizers import EOS, byte_level

LABELLED = [
    {"text": "the loom", "label": "cloth"},
    {"text": "warp and weft " * 9, "label": "cloth"},
    {"text": "a low tide", "label": "sea"},
    {"text": "a boat", "text_pair": "in the port", "label": "sea"},
    {"text": "rye", "label": "bread"},
    {"text": "the oven is hot", "label": "bread"},
]
PAIRS = [
    {"anchor": "the loom", "positive": "warp and weft " * 3, "negative": "a room"},
    {"anchor": "a low tide", "positive": "the sea is out", "negative": "a slow ride"},
    {"anchor": "rye", "positive": "a loaf of bread", "negative": "dye"},
    {"anchor": "the oven is hot", "positive": "heat", "negative": "the oven is not"},
]
_BERT = {
    "architectures": ["BertModel"],
    "model_type": "bert",
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "max_position_embeddings": 80,
}


def write_bert(folder):
    """Without a pooler."""
    rng, weights = np.random.default_rng(0), {}
    for name, axes in read_architecture(Settings(_BERT, "a tiny BERT")).param_shapes():
        weights[name] = rng.normal(name.endswith("LayerNorm.weight"), 0.1, tuple(axes.values())).astype(np.float32)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    write_json(folder / "config.json", _BERT)
    tokenizer = byte_level()
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<unk> $A </s>", pair="<unk> $A </s> $B:1 </s>:1", special_tokens=[("<unk>", 0), ("</s>", EOS)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "TokenizersBackend"})
    return folder


def loss_and_gradients(model, rows, replicas=None, **options):
    """Of a step on all the rows, or of a replica's share of it."""
    settings, replicas = RunSettings(**{"batch_size": len(rows), **options}), replicas or Replicas()
    data = read_for_encoder(DataSource(rows), model, None)
    objective = encoder_objective(model, settings, data, None)
    trained = detached({name: objective.model._params[name] for name in objective.trained_names})
    scorer = Scorer(objective, replicas, objective.frozen(), trained)
    work = objective.work(list(data.examples), Occasion(0, scorer, replicas))

    def share_of_step(params, batch):
        def mean(trained):
            return objective.loss(params | trained, batch).total / work.divisor

        return el.value_and_grad(mean)({name: params[name] for name in objective.trained_names})

    shares = [el.tree.map(lambda x: x.numpy(), scorer.apply(share_of_step, batch)) for batch in work.batches]
    gradients = {name: sum(grads[name] for _, grads in shares) for name in objective.trained_names}
    return float(sum(loss for loss, _ in shares)), gradients
