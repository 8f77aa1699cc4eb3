"""Tiny random Llamas against Transformers in float32."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import einloom as el
from tests.support.checkpoints import VOCAB, random_weights, write_checkpoint
from tests.support.models import tiny_folder, tiny_model

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

IDS = np.random.default_rng(0).integers(0, VOCAB, (2, 70))
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 100}
VARIANTS = {
    "grouped heads": {},
    "a KV head for each head": {"num_key_value_heads": None},
    "one KV head of its own size": {"num_key_value_heads": 1, "head_dim": 24},
    "tied head": {"tie_word_embeddings": True},
    "attention bias": {"attention_bias": True},
    "MLP bias": {"mlp_bias": True},
    "defaults": {"rope_theta": None, "rms_norm_eps": None, "tie_word_embeddings": None, "architectures": None},
    "large epsilon": {"rms_norm_eps": 0.1},
    "rope_parameters": {"rope_theta": None, "rope_parameters": {"rope_type": "default", "rope_theta": 90.0}},
    "linear RoPE": {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "llama3 RoPE": {"rope_scaling": {"rope_type": "llama3", **LLAMA3}},
    "llama3 in rope_parameters": {"rope_parameters": {"rope_type": "llama3", "rope_theta": 90.0, **LLAMA3}},
    "float32": {"weights": random_weights(dtype=np.float32), "torch_dtype": None, "dtype": "float32"},
    "float16": {"weights": random_weights(dtype=np.float16), "torch_dtype": "float16"},
    "tied in the config only": {"weights": random_weights(), "tie_word_embeddings": True},
}


def peer_of(folder, dtype=torch.float32):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).requires_grad_(False)


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits(tmp_path, variant):
    write_checkpoint(tmp_path, **VARIANTS[variant])
    logits = el.models.load(tmp_path).logits(IDS)
    assert (logits.names, logits.dtype) == (("batch", "seq", "vocab"), np.float32)
    assert_allclose(logits.numpy(), peer_of(tmp_path)(torch.tensor(IDS)).logits.numpy(), atol=1e-4)


def test_greedy_tokens():
    expected = peer_of(tiny_folder()).generate(torch.tensor(IDS[:1]), max_new_tokens=30, do_sample=False)
    assert tiny_model().generate(IDS[0], max_tokens=30).tokens == expected[0, IDS.shape[1] :].tolist()


@pytest.mark.parametrize("labels", [None, np.where(IDS % 3 == 0, -100, IDS[::-1])], ids=["ids", "labels"])
def test_loss(labels):
    model = tiny_model()
    expected = peer_of(tiny_folder())(torch.tensor(IDS), labels=torch.tensor(IDS if labels is None else labels)).loss
    for loss in (model.loss, el.jit(model.loss)):
        assert loss(model.params, IDS, labels).item() == pytest.approx(expected.item(), rel=1e-5)


def test_gradients(tmp_path):
    write_checkpoint(tmp_path, tie_word_embeddings=True, attention_bias=True)
    model, peer = el.models.load(tmp_path), peer_of(tmp_path).requires_grad_(True)
    peer(torch.tensor(IDS), labels=torch.tensor(IDS)).loss.backward()
    gradients = el.grad(model.loss)({name: weight.astype("float32") for name, weight in model.params.items()}, IDS)
    for name, weight in peer.named_parameters():
        assert_allclose(gradients[name].numpy(), weight.grad.numpy(), atol=1e-5, err_msg=name)


@pytest.mark.parametrize("tied", [False, True])
def test_transformers_opens_what_save_writes(tmp_path, tied):
    model = el.models.load(write_checkpoint(tmp_path / "base", tie_word_embeddings=tied))
    changed = model.with_params({name: weight.astype("float32") * 1.01 for name, weight in model.params.items()})
    changed.save(tmp_path / "saved")
    peer = peer_of(tmp_path / "saved", dtype="auto")
    assert peer.dtype == torch.float32
    assert_allclose(changed.logits(IDS).numpy(), peer(torch.tensor(IDS)).logits.numpy(), atol=1e-4)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert tokenizer.encode("the cat") == model.tokenizer.encode("the cat") and tokenizer.chat_template


def test_opens_what_transformers_writes_in_several_files(tmp_path):
    peer_of(tiny_folder(), torch.bfloat16).save_pretrained(tmp_path, max_shard_size="50KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert np.array_equal(el.models.load(tmp_path).logits(IDS).numpy(), tiny_model().logits(IDS).numpy())
