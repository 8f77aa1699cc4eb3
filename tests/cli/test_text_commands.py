import numpy as np
import pytest
from numpy.testing import assert_array_equal

import einloom as el
from tests.support.commands import refusal, succeed
from tests.support.encoders import NORMALIZE, PROMPTS, pooling, write_classifier, write_model, write_modules

LINES = ["the loom.", "", "a\tb \x1b[2Jc", "weft " * 300]
SHOWN = ["the loom.", "", "a b c", "weft " * 300]


@pytest.fixture(params=[("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r")], ids=str)
def file(request, tmp_path):
    encoding, end = request.param
    (tmp_path / "texts").write_bytes(end.join(LINES).encode(encoding))
    return tmp_path / "texts"


def fields(done):
    return [line.split("\t") for line in done.stdout.split("\n")[:-1]]


def test_rerank_shows_the_best_lines_first(tmp_path, file):
    folder = write_classifier(tmp_path / "model")
    scores = dict(zip([0, 2, 3], el.models.load(folder).rerank("the?", [line for line in LINES if line])))
    wanted = [[f"{scores[n]:.6g}", str(n + 1), SHOWN[n]] for n in sorted(scores, key=scores.get, reverse=True)]
    done = succeed("rerank", folder, "the?", file)
    assert fields(done) == wanted and "1 line cut" in done.stderr
    assert fields(succeed("rerank", folder, "the?", file, "--top", 2)) == wanted[:2]


def test_classify_gives_each_line_a_label_that_is_one_harmless_field(tmp_path, file):
    folder = write_classifier(tmp_path / "model", labels=2, id2label={0: "no\n\x1b]0;x\x07way", 1: "yes\tsir"})
    shown = {"no\n\x1b]0;x\x07way": "no way", "yes\tsir": "yes sir"}
    results = el.models.load(folder).classify(LINES)
    wanted = [[field for label, p in labels for field in (shown[label], f"{p:.4f}")] for labels in results]
    assert fields(succeed("classify", folder, file)) == [row[:2] for row in wanted]
    assert fields(succeed("classify", folder, file, file, "--top", 5)) == wanted * 2


def test_embed_takes_a_prompt_and_the_choice_to_normalise(tmp_path):
    folder = write_modules(write_model(tmp_path, "bert"), pooling("mean"), NORMALIZE, prompts=PROMPTS)
    texts, out = tmp_path / "texts", tmp_path / "out.npy"
    texts.write_text("\n".join(LINES))
    succeed("embed", folder, texts, "--out", out, "--prompt-name", "query", "--no-normalize")
    assert_array_equal(np.load(out), el.models.load(folder).embed(LINES, prompt_name="query", normalize=False))
    assert "choose among query, title" in refusal("embed", folder, texts, "--out", out, "--prompt-name", "a")
    assert "no head to rerank with" in refusal("rerank", folder, "a", texts)
    assert "no head to classify with" in refusal("classify", folder, texts)


def test_a_file_that_is_not_text_is_refused_before_any_result(tmp_path):
    folder, texts = write_classifier(tmp_path), tmp_path / "texts"
    texts.write_bytes(b"fine\ncaf\xe9\n")
    assert "texts:2: this is not UTF-8" in refusal("classify", folder, texts)
    assert "texts:2: this is not UTF-8" in refusal("rerank", folder, "a", texts)
