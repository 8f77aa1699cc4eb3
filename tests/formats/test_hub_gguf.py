"""GGUF files on the hub, through the real client and a hub on the loopback interface."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import suppress

import pytest
from huggingface_hub import constants, hf_hub_download, scan_cache_dir

import einloom as el
from einloom._formats.gguf_names import candidates, selector_for
from tests.support.checkpoints import write_checkpoint
from tests.support.commands import refusal, succeed
from tests.support.gguf_files import split_gguf, tiny_gguf
from tests.support.hub_server import serving

NAMES = [
    *("README.md", "Model-1.5B-Q4_K.gguf", "Model-1.5B-Q4_K_M.gguf", "Model-1.5B-IQ4_XS.gguf", "model.q4_0.GGUF"),
    *("Model-Q4_0_4_4.gguf", "Model-BF16.gguf", "Model-f16.gguf", "Model-UD-Q2_K_XL.gguf", "model_Q5_K_S.gguf"),
    *("Q8_0/Model-00001-of-00002.gguf", "Q8_0/Model-00002-of-00002.gguf", "Model-Q3_K_M-imatrix.gguf"),
    *("mmproj-Model-f16.gguf", "Model.mmproj-Q8_0.gguf", "imatrix.gguf", "Model-1.5B.imatrix.gguf"),
    *("a/Model-Q6_K.gguf", "b/Model-Q6_K.gguf", "../Model-Q4_1.gguf", "\x1b[2J-Q4_1.gguf"),
]


@pytest.mark.parametrize(
    ("selector", "meant"),
    [
        ("Q4_K", ["Model-1.5B-Q4_K.gguf"]),
        ("q4_k_m", ["Model-1.5B-Q4_K_M.gguf"]),
        ("Q4_0", ["model.q4_0.GGUF"]),
        ("F16", ["Model-f16.gguf"]),
        ("Q2_K_XL", ["Model-UD-Q2_K_XL.gguf"]),
        ("ud-q2_k_xl", ["Model-UD-Q2_K_XL.gguf"]),
        ("Q5_K_S", ["model_Q5_K_S.gguf"]),
        ("Q3_K_M", ["Model-Q3_K_M-imatrix.gguf"]),
        ("Q8_0", ["Q8_0/Model-00001-of-00002.gguf"]),
        ("model-00002-of-00002.gguf", ["Q8_0/Model-00001-of-00002.gguf"]),
        ("Q6_K", ["a/Model-Q6_K.gguf", "b/Model-Q6_K.gguf"]),
        ("b/Model-Q6_K.gguf", ["b/Model-Q6_K.gguf"]),
        *((selector, []) for selector in ("Q4", "K_M", "Q4_XS", "Q4_1", "Q4_.", "00001", "Q4_K.gguf")),
    ],
)
def test_what_a_tag_or_a_name_means(selector, meant):
    assert [model.first for model in candidates(NAMES, selector)] == meant


def test_each_model_is_offered_under_a_selector_that_means_it_alone():
    models = candidates(NAMES)
    assert len(models) == 13
    for model in models:
        assert candidates(NAMES, selector_for(model, models)) == [model]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Of the files here, only those that hold a model must ever be downloaded."""
    tiny_gguf(tmp_path / "repository" / "Tiny-Q8_0.gguf", "Q8_0")
    for name in ("README.md", "config.json", "mmproj-Tiny-Q8_0.gguf", "imatrix.gguf"):
        (tmp_path / "repository" / name).write_text("not needed")
    with serving(tmp_path / "repository", tmp_path / "cache", monkeypatch) as server:
        yield server


def file_of(source, **options):
    return el.models.load(source, **options)._checkpoint.folder


@pytest.mark.parametrize("source", ["acme/tiny:Q8_0", "acme/tiny:q8_0", "acme/tiny:Tiny-Q8_0.gguf", "acme/tiny"])
def test_one_file_is_downloaded_and_then_needs_no_request(hub, capsys, source):
    model = el.models.load(source)
    assert model.generate("the", 3) == el.models.load(hub.folder / "Tiny-Q8_0.gguf").generate("the", 3)
    assert hub.files_asked_for() == {"Tiny-Q8_0.gguf"}
    assert capsys.readouterr() == ("", "Downloading Tiny-Q8_0.gguf from acme/tiny\n")
    hub.requests.clear()
    assert file_of(source) == model._checkpoint.folder
    assert hub.requests == [] and capsys.readouterr().err == ""
    assert scan_cache_dir(constants.HF_HUB_CACHE).warnings == []


def test_a_terminal_gets_a_progress_bar(hub, tmp_path):
    termios = pytest.importorskip("termios")
    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    settings = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    settings |= {"HF_ENDPOINT": hub.endpoint, "HF_HOME": str(tmp_path / "home"), "HF_HUB_DISABLE_TELEMETRY": "1"}
    command = [sys.executable, "-m", "einloom", "plan", "acme/tiny:Q8_0", "--shards", "1", "--json"]
    done = subprocess.run(command, env=settings, stdout=subprocess.PIPE, stderr=theirs, check=True)
    os.close(theirs)
    shown = b""
    with open(ours, "rb", buffering=0) as terminal, suppress(OSError):  # which is how Linux reports the end
        while chunk := terminal.read(4096):
            shown += chunk
    assert b"Tiny-Q8_0.gguf: 100%" in shown and "q8_0" in json.loads(done.stdout)["dtype"]


def test_a_split_file_in_a_subfolder_also_after_an_interruption(hub):
    parts = split_gguf(hub.folder / "Q4_0" / "Tiny-Q4_0.gguf", kind="Q4_0")
    first = file_of("acme/tiny:Q4_0")
    assert hub.files_asked_for() == {f"Q4_0/{part.name}" for part in parts}
    first.with_name(parts[1].name).unlink()
    assert file_of(f"acme/tiny:{parts[2].name}") == first
    hub.requests.clear()
    assert file_of("acme/tiny:Q4_0") == first and hub.requests == []


def test_a_part_that_the_repository_lacks_is_named_before_any_download(hub):
    split_gguf(hub.folder / "Tiny-F32.gguf")[1].unlink()
    with pytest.raises(el.CheckpointError, match=r"acme/tiny lacks Tiny-F32-00002-of-00003\.gguf"):
        el.models.load("acme/tiny:F32")
    assert hub.files_asked_for() == set()


def test_several_candidates_are_listed_whatever_is_cached(hub):
    split_gguf(hub.folder / "Tiny-F32.gguf")
    tiny_gguf(hub.folder / "Other-Q8_0.gguf")
    el.models.load("acme/tiny:Tiny-Q8_0.gguf")
    everything = "Other-Q8_0.gguf, F32 (Tiny-F32-00001-of-00003.gguf), Tiny-Q8_0.gguf"
    for source, cause, listed in [
        ("acme/tiny", "several GGUF files;", everything),
        ("acme/tiny:Q4_K_M", "no GGUF file for 'Q4_K_M'", everything),
        ("acme/tiny:Q8_0", "several GGUF files for 'Q8_0'", "Other-Q8_0.gguf, Tiny-Q8_0.gguf"),
    ]:
        message = refusal("generate", source, "the")
        assert cause in message and message.endswith(f"as in acme/tiny:Other-Q8_0.gguf, from {listed}")
    assert hub.files_asked_for() == {"Tiny-Q8_0.gguf"}


def test_safetensors_go_first_unless_there_is_a_tag(hub):
    write_checkpoint(hub.folder)
    assert file_of("acme/tiny:Q8_0").is_file() and file_of("acme/tiny").is_dir()
    for path in hub.folder.glob("*.gguf"):
        path.unlink()
    with pytest.raises(el.CheckpointError, match="has no GGUF file of a model; leave out ':F16'"):
        el.models.load("acme/tiny:F16")


def test_a_file_that_another_program_cached_loads_without_the_hub(hub, monkeypatch):
    path = hf_hub_download("acme/tiny", "Tiny-Q8_0.gguf")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert str(file_of("acme/tiny:Q8_0")) == path
    with pytest.warns(UserWarning, match="cannot be asked which files acme/tiny has"):
        assert str(file_of("acme/tiny")) == path
    with pytest.raises(
        el.CheckpointError, match=r"Q4_0. of acme/tiny .*OFFLINE is set.*cached.* Q8_0 \(Tiny-Q8_0.gguf\)"
    ):
        el.models.load("acme/tiny:Q4_0")


def test_a_file_stays_cached_when_another_comes_from_a_newer_commit(hub, tmp_path):
    older = file_of("acme/tiny:Q8_0")
    tiny_gguf(shutil.copytree(hub.folder, tmp_path / "newer") / "Tiny-F32.gguf")
    commit = hub.publish(tmp_path / "newer")
    assert file_of("acme/tiny:F32").parent.name == commit
    hub.requests.clear()
    assert file_of("acme/tiny:Q8_0") == older and hub.requests == []
    hf_hub_download("acme/tiny", "Tiny-Q8_0.gguf")
    assert file_of("acme/tiny:Q8_0").parent.name == commit


def test_a_revision_has_its_own_files(hub, tmp_path):
    commit = hub.publish(tiny_gguf(tmp_path / "v2" / "Second-Q8_0.gguf").parent, "refs/pr/2")
    for _ in range(2):
        hub.requests.clear()
        assert file_of("acme/tiny:Q8_0").name == "Tiny-Q8_0.gguf"
        for source in ("acme/tiny:Q8_0", "acme/tiny"):
            for revision in ("refs/pr/2", commit):
                assert file_of(source, revision=revision).name == "Second-Q8_0.gguf"
    assert hub.requests == []


def test_an_adapter_names_its_base_by_the_id(hub, tmp_path):
    (data := tmp_path / "data.txt").write_text("The weft goes over the warp.")
    succeed("finetune", "acme/tiny:Q8_0", "--data", data, "--out", tmp_path / "out", "--steps", 1)
    config = json.loads((tmp_path / "out" / "adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == "acme/tiny:Q8_0" and "revision" not in config


def test_bad_ids(hub):
    for source, message in [
        ("acme/tiny:", "nothing after its colon"),
        ("acme/typo:Q8_0", "acme/typo is neither a folder nor"),
        ("acme/tiny/Tiny-Q8_0.gguf", "there is no file.*owner/name:FILE"),
    ]:
        with pytest.raises(el.CheckpointError, match=message):
            el.models.load(source)
    hub.gated = True
    with pytest.raises(el.CheckpointError, match="acme/tiny is gated"):
        el.models.load("acme/tiny:Q8_0")
