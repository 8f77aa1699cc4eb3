"""The families of text encoders against Transformers: outputs, gradients, shards, formats, adapters and saving."""

import numpy as np
import peft
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file

import einloom as el
from tests.support.checkpoints import VOCAB
from tests.support.encoders import ENCODERS, PAD, TEXTS, change_json, write_model
from tests.support.families import CONTEXT, distance, peer_of, torch, transformers

pytestmark = pytest.mark.filterwarnings("error:.*no use for")
NEW = [family for family in ENCODERS if family != "bert"]
every_family = pytest.mark.parametrize("family", NEW)
IDS = np.random.default_rng(0).integers(PAD + 1, VOCAB, (3, 37))
MASK = np.array([np.arange(37) < 20, np.arange(37) >= 30, np.arange(37) >= 0], np.int64)
PADDED = np.where(MASK, IDS, PAD)
PADDED[2, 5] = PAD  # within a text, where it still moves RoBERTa's positions


def states_of(peer, ids=PADDED, mask=MASK):
    return peer.base_model(input_ids=torch.tensor(ids), attention_mask=torch.tensor(mask))[0]


def assert_same_states(model, peer):
    assert_allclose(model.hidden_states(PADDED, MASK).numpy()[MASK == 1], states_of(peer)[MASK == 1], atol=1e-4)


@pytest.mark.parametrize(
    ("family", "ending", "changes"),
    [
        *((family, "ForMaskedLM", {}) for family in NEW),
        ("roberta", "Model", {"pad_token_id": 4, "hidden_act": "relu", "layer_norm_eps": 0.1}),
        ("roberta", "ForQuestionAnswering", {}),
        ("distilbert", "Model", {"activation": "relu", "sinusoidal_pos_embds": True}),
        ("mpnet", "Model", {"hidden_act": "silu", "layer_norm_eps": 0.1, "pad_token_id": 4}),
        ("modernbert", "Model", {"attention_bias": True, "mlp_bias": True, "norm_bias": True, "norm_eps": 0.1}),
        ("modernbert", "ForTokenClassification", {"local_attention": 7, "hidden_activation": "silu"}),
        ("modernbert", "Model", {"rope_scaling": {"rope_type": "linear", "factor": 4.0}, "local_rope_theta": 20}),
    ],
    ids=str,
)
def test_hidden_states(tmp_path, family, ending, changes):
    folder = write_model(tmp_path, family, ending, **changes)
    assert_same_states(el.models.load(folder), peer_of(folder))


@pytest.mark.parametrize(
    "changes",
    [
        {"global_rope_theta": 500, "local_rope_theta": 20, "global_attn_every_n_layers": 2},
        {"global_attn_every_n_layers": 1, "rope_theta": 7},
        {"local_attention": ..., "norm_eps": ...},
    ],
    ids=str,
)
def test_older_configs_of_modernbert(tmp_path, changes):
    folder = change_json(
        write_model(tmp_path, "modernbert") / "config.json", rope_parameters=..., layer_types=..., **changes
    )
    assert_same_states(el.models.load(folder), peer_of(folder))


def test_mpnet_has_the_bucket_of_every_distance(tmp_path):
    folder, ids = write_model(tmp_path, "mpnet", max_position_embeddings=202), np.arange(2, 202)[None]
    assert_allclose(el.models.load(folder).hidden_states(ids), states_of(peer_of(folder), ids, ids > 0), atol=1e-4)


@pytest.mark.parametrize("family", ["roberta", "mpnet"])
def test_the_context_ends_with_the_table_of_positions(tmp_path, family):
    model = el.models.load(write_model(tmp_path, family))
    assert model.hidden_states([[5] * (CONTEXT - 2)]).shape == (1, CONTEXT - 2, 128)
    with pytest.raises(el.Error, match="context length"):
        model.hidden_states([[5] * (CONTEXT - 1)])


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("roberta", {"position_embedding_type": "relative_key"}),
        ("roberta", {"is_decoder": True}),
        ("roberta", {"max_position_embeddings": 2}),
        ("distilbert", {"activation": "mish"}),
        ("mpnet", {"relative_attention_num_buckets": 16}),
        ("modernbert", {"classifier_pooling": "max"}),
        ("modernbert", {"layer_types": ["full_attention", "chunked_attention"]}),
        ("modernbert", {"is_causal": True}),
    ],
    ids=str,
)
def test_an_option_is_refused_by_name(tmp_path, family, changes):
    with pytest.raises(el.CheckpointError, match=next(iter(changes))):
        el.models.load(change_json(write_model(tmp_path, family) / "config.json", **changes))


@every_family
def test_gradients_whole_and_sharded(tmp_path, family):
    folder = write_model(tmp_path / "model", family)
    model, peer = el.models.load(folder), peer_of(folder).requires_grad_(True)
    seeds = np.random.default_rng(1).standard_normal((*IDS.shape, 128), np.float32) / 10 * (MASK == 1)[..., None]
    (states_of(peer, IDS) * torch.tensor(seeds)).sum().backward()
    wanted = {name: weight.grad for name, weight in peer.named_parameters()}

    gradient = el.grad(lambda params: (model.apply(params, IDS, MASK).unnamed() * seeds).sum())
    for compiled in (el.jit(gradient), el.jit(gradient, shard={"kv_heads": 3, "mlp": 3})):
        for name, got in compiled(model.params).items():
            assert_allclose(got, wanted[name], atol=1e-4 * max(wanted[name].abs().max(), 1), err_msg=name)


@every_family
def test_packed_texts_whole_sharded_and_in_other_formats(tmp_path, family):
    folder = write_model(tmp_path, family)
    peer = peer_of(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    wanted = np.array([peer(**tokenizer(text, truncation=True, return_tensors="pt"))[0][0].mean(0) for text in TEXTS])
    for shards in (1, 3):
        assert_allclose(el.models.load(folder, shards=shards).embed(TEXTS), wanted, atol=1e-4)
    for options in ({"quantize": "q8_0"}, {"precision": "bfloat16"}):
        assert 1e-4 < distance(el.models.load(folder, **options).embed(TEXTS), wanted) < 0.05
    plan = el.parallel.Plan.for_model(folder, 3)
    assert (plan.get("blk.1.ffn_down").mode, plan.get("blk.1.attn_output").mode) == ("row", "row")


@every_family
@pytest.mark.parametrize("ending", ["Model", "ForMaskedLM"])
def test_an_adapter_on_every_module_is_applied_and_saved(tmp_path, family, ending):
    base = write_model(tmp_path / "base", family, ending)
    peer = peer_of(base)
    kinds = torch.nn.Linear | torch.nn.Embedding
    names = [name for name, module in peer.named_modules() if isinstance(module, kinds)]
    targets = [name for name in names if not name.endswith(("decoder", "projector"))]  # which are tied
    torch.manual_seed(0)
    adapted = peft.get_peft_model(
        peer, peft.LoraConfig(r=2, lora_alpha=0.2, target_modules=targets, init_lora_weights=False)
    )
    adapted.requires_grad_(False).save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    model = el.models.load(base, adapter=tmp_path / "adapter")
    assert_same_states(model, peer)
    model.save(tmp_path / "merged")
    assert_same_states(model, peer_of(tmp_path / "merged"))
    assert load_file(tmp_path / "merged" / "model.safetensors").keys() == load_file(base / "model.safetensors").keys()


@pytest.mark.parametrize(
    "source", ["FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base", "answerdotai/ModernBERT-base"]
)
def test_real_weights(source):
    model, text = el.models.load(source), "Größe 42, s'il vous plaît. The weft goes over the warp. " * 9
    folder = model._checkpoint.folder
    ids = transformers.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt")["input_ids"]
    assert_array_equal(model.tokenizer.encode(text), ids[0])
    assert distance(model.hidden_states(ids.numpy()), peer_of(folder).base_model(ids)[0]) < 2e-5
