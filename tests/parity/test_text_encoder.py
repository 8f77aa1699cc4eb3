"""`embed` against sentence-transformers, `hidden_states` against Transformers, and the command."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from tokenizers import Tokenizer

import einloom as el
from tests.support import commands, ranks
from tests.support.checkpoints import MINILM, write_json
from tests.support.families import CONTEXT, copy_of, family_folder, inputs_of, peer_of, torch
from tests.text.tokenizer_kinds import word_piece

sentence_transformers = pytest.importorskip("sentence_transformers")

TEXTS = ["the loom.", "", "A Cab", "a b c d " * 9, " ü ", "weft " * 300, "the", "</S> A</s>"]
POOLING, ENCODER, WHOLE = "1_Pooling/config.json", "sentence_bert_config.json", "config_sentence_transformers.json"


def pipeline(folder, modules=("Pooling",), **documents):
    (copy_of("bert", folder) / "1_Pooling").mkdir(exist_ok=True)
    listed = [
        {"idx": i, "name": str(i), "path": f"{i}_{kind}" if i else "", "type": f"sentence_transformers.models.{kind}"}
        for i, kind in enumerate(["Transformer", *modules])
    ]
    write_json(folder / "modules.json", listed)
    documents[POOLING] = {"word_embedding_dimension": 128} | documents.get(POOLING, {"pooling_mode_mean_tokens": True})
    for name, document in documents.items():
        write_json(folder / name, document)
    return folder


def check_against_peer(source, texts=TEXTS):
    got, peer = (
        el.models.load(source).embed(texts),
        sentence_transformers.SentenceTransformer(str(source), device="cpu"),
    )
    assert type(got) is np.ndarray and got.dtype == np.float32
    assert_allclose(got, peer.encode(texts), atol=2e-5)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"modules": ("Pooling", "Normalize"), POOLING: {"pooling_mode_cls_token": True}},
        {POOLING: {f"pooling_mode_{mode}_tokens": True for mode in ("mean_sqrt_len", "max", "weightedmean")}},
        {POOLING: {"pooling_mode": ["lasttoken", "cls"]}},
        {ENCODER: {"max_seq_length": 12, "do_lower_case": True}},
        {
            "tokenizer_config.json": {
                "tokenizer_class": "TokenizersBackend",
                "pad_token": "<unk>",
                "model_max_length": 20,
                "truncation_side": "left",
            }
        },
        {WHOLE: {"prompts": {"ask": None}, "default_prompt_name": "ask"}},
        {WHOLE: {"default_prompt_name": "query"}},
        {WHOLE: {"prompts": {"ask": "A"}, "default_prompt_name": "ask"}, ENCODER: {"do_lower_case": True}},
        {"tokenizer_config.json": {"tokenizer_class": "TokenizersBackend", "pad_token": "<unk>", "max_len": 7}},
        {
            "modules": ("Pooling", "Normalize"),
            WHOLE: {"prompts": {"query": "ask: "}, "default_prompt_name": "query", "truncate_dim": 40},
        },
    ],
    ids=str,
)
def test_vectors_follow_the_checkpoint(tmp_path, settings):
    check_against_peer(pipeline(tmp_path, **settings))


@pytest.mark.parametrize("tokenizer_lowers", [False, True])
@pytest.mark.parametrize("encoder_lowers", [False, True])
def test_lower_casing_spares_special_tokens_and_ignores_a_words_end(tmp_path, tokenizer_lowers, encoder_lowers):
    settings = {"tokenizer_class": "BertTokenizer", "do_lower_case": tokenizer_lowers}
    folder = pipeline(tmp_path, **{ENCODER: {"do_lower_case": encoder_lowers}, "tokenizer_config.json": settings})
    word_piece().save(str(folder / "tokenizer.json"))
    check_against_peer(folder, ["The [MASK] [mask] [SEP]", "ΟΔΟΣ İ É", "The Cat " * 2000])


def test_the_side_to_cut_may_come_from_tokenizer_json(tmp_path):
    stored = Tokenizer.from_file(str(pipeline(tmp_path) / "tokenizer.json"))
    stored.enable_truncation(9, direction="left")
    stored.save(str(tmp_path / "tokenizer.json"))
    check_against_peer(tmp_path, [*TEXTS, "a " * 9000 + "the loom"])


def test_without_modules_json_the_other_files_still_count_with_a_warning(tmp_path):
    settings = {POOLING: {"pooling_mode": "cls"}, ENCODER: {"max_seq_length": 5}, WHOLE: {"truncate_dim": 8}}
    expected = el.models.load(pipeline(tmp_path, **settings)).embed(TEXTS)
    (tmp_path / "modules.json").unlink()
    (tmp_path / "chat_template.jinja").write_text("{{ messages }}")
    with pytest.warns(UserWarning, match="would ignore 1_Pooling"), pytest.warns(UserWarning, match="chat template"):
        assert_allclose(el.models.load(tmp_path).embed(TEXTS), expected)


def test_a_pipeline_that_sentence_transformers_saved(tmp_path):
    sentence_transformers.SentenceTransformer(str(family_folder("bert")), device="cpu").save(str(tmp_path))
    check_against_peer(tmp_path)


def test_a_plain_bert_and_a_real_one():
    check_against_peer(family_folder("bert"))
    check_against_peer(MINILM, [*TEXTS, "Naïve café, 你好!"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"modules": ("Pooling", "LayerNorm")}, "Pooling, LayerNorm are not supported"),
        ({POOLING: {"pooling_mode": "median"}}, "pooling_mode"),
        ({ENCODER: {"max_seq_length": 2}}, "no room for text"),
        ({ENCODER: {"transformer_task": "fill-mask"}}, "transformer_task"),
        ({ENCODER: {"modality_config": {"message": {"method": "forward"}}}}, "modality_config.message"),
        ({ENCODER: {"modality_config": {"text": {"method_output_name": "pooler_output"}}}}, "pooler_output"),
        ({ENCODER: {"tokenizer_name_or_path": "elsewhere"}}, "tokenizer_name_or_path"),
        ({WHOLE: {"default_prompt_name": "absent"}}, "prompts.absent"),
        ({"modules.json": [{"type": "own.Transformer"}, {"type": "own.Pooling"}]}, "own.Transformer"),
        ({"modules.json": {}}, "list of modules"),
    ],
)
def test_another_pipeline_is_refused_by_name(tmp_path, settings, message):
    with pytest.raises(el.CheckpointError, match=message):
        el.models.load(pipeline(tmp_path, **settings)).embed("a")


def test_a_vector_does_not_depend_on_its_neighbours_and_nothing_recompiles():
    model, texts = el.models.load(family_folder("bert")), [f"{'ab ' * (n % 50)}c" for n in range(1100)]
    alone = np.array([model.embed(text) for text in texts[:50]] * 22)
    compiled = el.stats().traces
    for batch_size in (3, 32, 10**6):
        assert_allclose(model.embed(iter(texts), batch_size), alone, atol=1e-5)
    assert el.stats().traces == compiled and model.embed([]).shape == (0, 128)


def test_bad_arguments():
    model = el.models.load(family_folder("bert"))
    for call, message in [
        (lambda: model.embed(["a", None]), "one of the texts is None"),
        (lambda: model.embed(b"a"), "not bytes"),
        (lambda: model.embed("\ud800"), "not valid Unicode"),
        (lambda: model.embed("a", batch_size=0), "batch_size must be"),
        (lambda: model.hidden_states([[1, 2]], [[1]]), r"mask \(1, 1\) must have the shape"),
        (lambda: model.hidden_states([[1] * (CONTEXT + 1)]), "context length"),
    ]:
        with pytest.raises(el.Error, match=message):
            call()


def test_states_that_are_not_finite_are_an_error_and_huge_ones_are_normalised(tmp_path):
    model = el.models.load(pipeline(tmp_path, ("Pooling", "Normalize")))
    name = "encoder.layer.1.output.LayerNorm.weight"
    for factor in (np.nan, np.inf):
        with pytest.raises(el.Error, match="not finite"):
            model.with_params(model.params | {name: model.params[name] * factor}).embed("the loom")
    vector = model.with_params(model.params | {name: model.params[name] * 1e25}).embed("the loom")
    assert np.linalg.norm(vector) == pytest.approx(1)


def test_the_command_cuts_long_lines_and_names_one_that_it_cannot(tmp_path):
    folder, texts, out = copy_of("bert", tmp_path), tmp_path / "texts", tmp_path / "out.npy"
    texts.write_text("\n".join(["the loom " * 300_000, "a" + " " * 2_000_000 + "b", "c" * 2_000_000]))
    assert "1 line cut" in commands.succeed("embed", folder, texts, "--out", out).stderr
    assert_allclose(np.load(out), el.models.load(folder).embed(["the loom " * 50, "a b", "<unk>"]), atol=1e-5)
    settings = {"added_tokens_decoder": {"70": {"content": "the"}}}
    write_json(folder / "tokenizer_config.json", settings)
    assert "texts:3: this tokenizer would have to read" in commands.refusal("embed", folder, texts, "--out", out)


def test_hidden_states_with_padding_at_either_end():
    ids, folder = inputs_of("bert"), family_folder("bert")
    mask = np.array([np.arange(37) < 20, np.arange(37) >= 30], np.int64)
    got = el.models.load(folder).hidden_states(ids, mask)
    assert got.names == ("batch", "seq", "embed")
    assert_allclose(got, peer_of(folder)(torch.tensor(ids), torch.tensor(mask))[0], atol=1e-4)


@pytest.mark.parametrize(("encoding", "end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r")])
def test_row_i_is_line_i(tmp_path, encoding, end):
    lines, folder, out = [*TEXTS, "a\x0bb\u2028c", ""], family_folder("bert"), tmp_path / "vectors"
    (tmp_path / "texts").write_bytes("".join(line + end for line in lines).encode(encoding))
    assert "1 line cut" in commands.succeed("embed", folder, tmp_path / "texts", "--out", out).stderr
    assert_allclose(np.load(out), el.models.load(folder).embed(lines), atol=1e-6)
    for count in (0, 3):
        commands.run("embed", folder, "-", "--out", out, stdin=end.join(lines[:count]).encode(encoding))
        assert_allclose(np.load(out), el.models.load(folder).embed(lines[:count]), atol=1e-5)


def test_a_failure_leaves_the_files_as_they_were(tmp_path):
    texts, out, folder = tmp_path / "texts", tmp_path / "out.npy", family_folder("bert")
    texts.write_bytes(b"fine\n" * 9000 + b"caf\xe9\n")
    out.write_text("earlier")
    assert "texts:9001: this is not UTF-8" in commands.refusal("embed", folder, texts, "--out", out)
    assert "would overwrite" in commands.refusal("embed", folder, out, "--out", out)
    assert "cannot read" in commands.refusal("embed", folder, tmp_path / "absent", "--out", out)
    assert "is a folder" in commands.refusal("embed", folder, texts, "--out", tmp_path)
    assert out.read_text() == "earlier" and len(list(tmp_path.iterdir())) == 2


def test_two_ranks_embed_what_the_first_one_reads(tmp_path):
    command = ranks.command("embed", family_folder("bert"), "-", "--out", tmp_path / "out.npy", "--shards", 2)
    ranks.succeed(command, command, stdin="\n".join(TEXTS))
    assert_allclose(np.load(tmp_path / "out.npy"), el.models.load(family_folder("bert")).embed(TEXTS), atol=1e-5)
