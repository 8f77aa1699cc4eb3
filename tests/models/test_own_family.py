"""A user's own family: registering it, what it then gets, and the mistakes that are named."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import einloom as el
from einloom.families import DecoderFamily, register
from tests.support.checkpoints import random_ids, write_checkpoint
from tests.support.commands import refusal, succeed
from tests.support.models import tiny_folder, tiny_model

LLAMA = Path(__file__).parents[2] / "examples" / "llama_family.py"
IDS = [random_ids(9)]
VOCAB, EMBED, MLP = {"vocab": 272}, {"embed": 64}, {"mlp": 96}


@pytest.fixture
def own_file(tmp_path):
    """The example, for checkpoints of the type "mine"."""
    path = tmp_path / "mine.py"
    path.write_text(LLAMA.read_text().replace('register("llama"', 'register("mine"'))
    return path


@pytest.fixture
def own_folder(tmp_path):
    return write_checkpoint(tmp_path / "model", model_type="mine")


@pytest.mark.parametrize("options", [{}, {"quantize": "q8_0", "shards": 2}], ids=str)
def test_a_users_llama_gives_the_bits_of_the_built_in_one(options):
    built_in = el.models.load(tiny_folder(), **options)
    runpy.run_path(str(LLAMA))
    own = el.models.load(tiny_folder(), **options)
    assert "MyLlama" in repr(own) and "MyLlama" not in repr(built_in)
    got, wanted = (model.generate(IDS[0], 12, ignore_eos=True, logprobs=0) for model in (own, built_in))
    assert (got.tokens, got.logprobs.tobytes()) == (wanted.tokens, wanted.logprobs.tobytes())


def test_the_commands_take_a_familys_file(tmp_path, own_file, own_folder):
    assert "el.families.register adds another" in refusal("plan", own_folder, "--shards", 2)
    assert "blk.N.attn_q" in succeed("plan", own_folder, "--shards", 2, "--family", own_file).stdout
    (tmp_path / "data.txt").write_text("The weft goes over the warp. " * 4)
    options = "--data", tmp_path / "data.txt", "--steps", 2, "--lr", 0.01
    succeed("finetune", own_folder, *options, "--out", tmp_path / "lora", "--family", own_file)
    succeed("merge", own_folder, tmp_path / "lora", "--out", tmp_path / "merged", "--family", own_file)
    tuned = el.models.load(tiny_folder(), adapter=tmp_path / "lora").logits(IDS)
    assert np.abs(tuned.numpy() - tiny_model().logits(IDS).numpy()).max() > 0.1
    assert_allclose(el.models.load(tmp_path / "merged").logits(IDS), tuned, atol=1e-3)
    own_file.write_text("x = 1")
    assert "mine.py registers no family" in refusal("generate", own_folder, "a", "--family", own_file)


def test_an_installed_package_gives_a_family_by_an_entry_point(tmp_path, monkeypatch, own_file, own_folder):
    own_file.write_text(own_file.read_text().replace('register("mine", MyLlama)', ""))
    (record := tmp_path / "mine-1.0.dist-info").mkdir()
    (record / "METADATA").write_text("Name: mine\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text("[einloom.families]\nmine = mine:MyLlama\nlost = mine:Absent\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert "MyLlama" in repr(el.models.load(own_folder))
    with pytest.raises(el.CheckpointError, match=r"cannot import the installed family lost \(mine:Absent\)"):
        el.models.load(write_checkpoint(tmp_path / "lost", model_type="lost"))


class Plain(DecoderFamily):
    """An embedding and a head, with whatever a test puts between them."""

    context_length = 32

    def __init__(self, config):
        pass

    def hidden_states(self, p, ids):
        return self.between(p, p.embedding("model.embed_tokens", ids, VOCAB, EMBED))

    def head(self, p, x):
        return p.linear("lm_head", x, EMBED, VOCAB)


def load_with(folder, between, **attributes):
    register("mine", type("Mine", (Plain,), {"between": staticmethod(between), **attributes}))
    return el.models.load(folder)


@pytest.mark.filterwarnings("ignore:.*no use for")
def test_a_family_needs_no_state_and_may_use_a_weight_twice(own_folder):
    def twice(p, x):
        for _ in range(2):
            x = x * p.weight("model.norm.weight", EMBED)
        return x

    model = load_with(own_folder, twice)
    table, scale, head = (weight.astype("float32").numpy() for weight in model.params.values())
    token = model.generate([5], max_tokens=1, ignore_eos=True).tokens[0]
    assert token == (head @ (table[5] * scale**2)).argmax()


def heads(x):
    return x.split_axis("embed", kv_heads=2, dim=32)


@pytest.mark.parametrize(
    ("between", "message"),
    [
        (lambda p, x: x.sum("embed"), r"Mine.hidden_states must give a tensor with the axes \['seq', 'embed'\]"),
        (lambda p, x: p.linear("a", x, MLP, EMBED), "a takes the axes {'mlp': 96}, but its input is"),
        (lambda p, x: p.linear("a", x, EMBED, EMBED), 'a has "embed" among both its inputs and its outputs'),
        (lambda p, x: p.linear("a", x, "embed", MLP), "axes are a dict of their extents"),
        (lambda p, x: p.linear("a", x, EMBED, {"mlp": 0}), 'the axis "mlp" needs a positive extent'),
        (lambda p, x: p.linear("a", x, EMBED, {"both": [MLP, MLP]}), "is for fused_linear"),
        (lambda p, x: p.fused_linear("a", x, EMBED, MLP), "a fused weight has one axis in parts"),
        (lambda p, x: p.linear("a", x, EMBED, VOCAB, tied_to="b"), "a is tied to b, which is no earlier matrix"),
        (lambda p, x: p.weight("w", EMBED) + p.weight("w", MLP), "'w' is used in two ways"),
        (lambda p, x: p.attend(x, x, x), "attend: q must have the axes"),
        (lambda p, x: p.attend(heads(x).expand(group=1), heads(x), heads(x), window=0), "window must be a positive"),
        (lambda p, x: p.attend(heads(x).expand(group=1), heads(x), heads(x), bias=x), "bias only in an encoder"),
        (lambda p, x: p.rotate(heads(x), 10_000), "rotate takes what read_rope gives"),
        (lambda p, x: x * p.weight("model.gain", EMBED), "lacks the tensor 'model.gain'"),
    ],
)
def test_a_mistake_is_named_when_the_model_loads(own_folder, between, message):
    with pytest.raises(el.Error, match=message):
        load_with(own_folder, between)


@pytest.mark.parametrize(
    "between",
    [
        lambda p, x: x - x.mean("seq"),
        lambda p, x: el.cumsum(x, axis="seq"),
        lambda p, x: x + x[{"seq": 0}],
        lambda p, x: x[{"seq": slice(None, None, -1)}],
        lambda p, x: el.nn.softmax(x, "seq"),
        lambda p, x: x + el.arange(x.sizes["seq"], names=("seq",)),
        lambda p, x: x / x.sizes["seq"],
        lambda p, x: el.concat([x, x], "seq")[{"seq": slice(1, x.sizes["seq"] + 1)}],
        lambda p, x: el.nn.attention(x, x.rename(seq="key"), x.rename(seq="key"), dim="embed"),
        lambda p, x: el.nn.short_conv(x, p.weight("w", {"tap": 2, **EMBED})),
        lambda p, x: el.scan(lambda total, row: (total + row,) * 2, p.weight("w", EMBED), x)[1],
        lambda p, x: el.checkpoint(lambda x: x * x.max("seq"))(x),
        lambda p, x: el.cond(True, lambda: x * x.max("seq"), lambda: x),
    ],
)
def test_a_decoder_that_mixes_tokens_by_itself_is_refused(own_folder, between):
    with pytest.raises(el.ShapeError, match=r'(?s)works along "seq".*at test_own_family\.py:\d+$'):
        load_with(own_folder, between)


def test_a_score_function_is_refused(own_folder):
    with pytest.raises(el.Error, match="attend takes no score function"):
        load_with(own_folder, lambda p, x: p.attend(x, x, x, score=lambda s, at: s))


@pytest.mark.filterwarnings("ignore:.*no use for")
def test_any_work_on_each_token_is_allowed(own_folder):
    def between(p, x):
        x = el.cumsum(el.sort(x, "embed"), axis="embed") + el.sin(p.positions.astype("float32"))
        x = el.checkpoint(lambda x: el.nn.softmax(x, "embed"))(x)
        return el.concat([x[{"embed": slice(3, None)}], el.top_k(x, 3, axis="embed")[0]], "embed")

    model = load_with(own_folder, between)
    wanted = el.nn.log_softmax(model.logits(IDS), "vocab").numpy()[0, np.arange(8), IDS[0][1:]]
    assert_allclose(model.score(IDS[0]), wanted, atol=1e-5)


def test_an_error_quotes_the_users_line(own_folder):
    with pytest.raises(el.ShapeError, match=r"at test_own_family\.py:\d+$"):
        load_with(own_folder, lambda p, x: p.linear("a", x, MLP, EMBED))


@pytest.mark.filterwarnings("ignore:.*no use for")
def test_a_family_that_changes_its_calls_is_told_so(own_folder):
    names = iter(["model.norm.weight", "another"])
    model = load_with(own_folder, lambda p, x: x * p.weight(next(names), EMBED))
    with pytest.raises(el.TraceError, match="other calls than when the model was loaded"):
        model.logits(IDS)


def test_what_is_no_family_is_refused(own_folder):
    with pytest.raises(el.Error, match="must be a subclass of DecoderFamily"):
        register("mine", dict)
    with pytest.raises(el.Error, match="must define __init__ and head and hidden_states"):
        register("mine", DecoderFamily)
    with pytest.raises(el.Error, match="Mine must set context_length"):
        load_with(own_folder, lambda p, x: x, context_length=None)
