"""The real hub client against a hub that this file serves on the loopback interface."""

import json

import pytest
from huggingface_hub import constants, hf_hub_download

import einloom as el
from einloom._formats.sources import open_checkpoint
from tests.support.checkpoints import random_weights, split_weights, write_checkpoint, write_json
from tests.support.commands import refusal, succeed
from tests.support.hub_server import serving


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving(write_checkpoint(tmp_path / "tiny"), tmp_path / "cache", monkeypatch) as server:
        yield server


def opened(source="acme/tiny", check_config=lambda config: ["tokenizer.json"]):
    return open_checkpoint(source, check_config)


def test_downloads_only_what_is_needed_and_says_so_on_stderr(hub, capsys):
    for name in ("pytorch_model.bin", "consolidated.safetensors", "modeling.py", "README.md"):
        (hub.folder / name).write_text("not needed")
    assert opened().map_weights().keys() == random_weights().keys()
    assert hub.files_asked_for() == {"config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"}
    out, err = capsys.readouterr()
    assert out == "" and "Downloading model.safetensors from acme/tiny" in err


@pytest.mark.parametrize("has_tokenizer", [True, False])
def test_a_cached_model_makes_no_request(hub, has_tokenizer):
    if not has_tokenizer:
        (hub.folder / "tokenizer.json").unlink()
    first = opened()
    hub.requests.clear()
    assert opened() == first and hub.requests == []


def test_the_template_for_tools_and_the_added_tokens_are_downloaded(hub):
    extras = {"additional_chat_templates/tool_use.jinja": b"{{ tools }}", "added_tokens.json": b'{"<new>": 7}'}
    (hub.folder / "additional_chat_templates").mkdir()
    for name, content in extras.items():
        (hub.folder / name).write_bytes(content)
    assert extras.items() <= opened().documents.items()


def test_a_model_cached_with_no_record_of_its_optional_files_makes_no_request(hub):
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"):
        hf_hub_download("acme/tiny", name)
    hub.requests.clear()
    assert el.models.load("acme/tiny").tokenizer is not None and hub.requests == []


def test_an_interrupted_download_is_completed(hub):
    split_weights(hub.folder, random_weights())
    (opened().folder / "model-1.safetensors").unlink()
    assert opened().map_weights().keys() == random_weights().keys()


def test_weights_that_another_library_cached_get_their_tokenizer_when_the_hub_answers(hub):
    for name in ("config.json", "model.safetensors"):
        hf_hub_download("acme/tiny", name)
    hub.broken = True
    with pytest.warns(UserWarning, match="cannot be asked whether acme/tiny has tokenizer.json"):
        assert opened().documents.keys() == {"config.json"}
    hub.broken = False
    assert "tokenizer.json" in opened().documents


def test_an_unsupported_model_is_refused_before_its_weights_download(hub):
    with pytest.raises(el.CheckpointError, match=r"acme/tiny/config\.json: model_type"):
        opened(check_config=lambda config: config.allow_only("model_type", "other"))
    assert hub.files_asked_for() == {"config.json"}


def test_gated(hub):
    hub.gated = True
    with pytest.raises(el.CheckpointError, match=r"acme/tiny is gated: accept its terms.*hf auth login"):
        opened()


def test_missing(hub):
    with pytest.raises(el.CheckpointError, match=r"acme/typo is neither a folder nor.*check the spelling"):
        opened("acme/typo")
    with pytest.raises(el.CheckpointError, match="nor a valid Hugging Face id"):
        opened("acme/a..b")


def test_a_pickle_is_not_downloaded(hub):
    (hub.folder / "model.safetensors").rename(hub.folder / "pytorch_model.bin")
    with pytest.raises(el.CheckpointError, match="pickle"):
        opened()
    assert hub.files_asked_for() == set()


def test_a_failing_hub_and_offline_mode(hub, monkeypatch):
    hub.broken = True
    with pytest.raises(el.CheckpointError, match=r"cannot download acme/tiny .*check the connection"):
        opened()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(el.CheckpointError, match="HF_HUB_OFFLINE is set"):
        opened()


def publish_variant(hub, folder, ref):
    """The same weights with a shorter context."""
    config = json.loads((write_checkpoint(folder) / "config.json").read_text())
    write_json(folder / "config.json", config | {"max_position_embeddings": 48})
    return hub.publish(folder, ref)


@pytest.mark.parametrize("ref", ["v1.0", "refs/pr/7", None], ids=["tag", "pull request", "commit"])
def test_a_revision_is_cached_beside_the_main_branch(hub, tmp_path, ref):
    commit = publish_variant(hub, tmp_path / "other", ref or "other")
    for _ in range(2):
        hub.requests.clear()
        assert el.models.load("acme/tiny", revision=ref or commit).config.max_position_embeddings == 48
        assert el.models.load("acme/tiny").config.max_position_embeddings != 48
    assert hub.requests == []


def test_bad_revisions(hub):
    with pytest.raises(el.CheckpointError, match="acme/tiny has no revision 'v9'"):
        el.models.load("acme/tiny", revision="v9")
    for revision in ("", "../../x", "/x", "a b", "\x1b[2J", 7):
        with pytest.raises(el.Error, match="revision must"):
            el.models.load("acme/tiny", revision=revision)
    with pytest.raises(el.Error, match=r"only to a hub id, but .*tiny is a local path"):
        el.models.load(hub.folder, revision="main")


def test_a_plan_downloads_only_the_config_of_its_revision(hub, tmp_path):
    publish_variant(hub, tmp_path / "other", "v1")
    assert json.loads(succeed("plan", "acme/tiny", "--shards", 1, "--revision", "v1", "--json").stdout)["context"] == 48
    assert hub.files_asked_for() == {"config.json"}


def test_a_fine_tune_records_its_revision_and_resumes_only_on_that_model(hub, tmp_path):
    publish_variant(hub, tmp_path / "other", "v1")
    (data := tmp_path / "data.txt").write_text("The weft goes over the warp.")
    run = "finetune", "acme/tiny", "--data", data, "--out", tmp_path / "out"
    succeed(*run, "--steps", 1, "--revision", "v1")
    assert "the model is not the one" in refusal(*run, "--steps", 2, "--resume")
    succeed(*run, "--steps", 2, "--resume", "--revision", "v1")
    config = json.loads((tmp_path / "out" / "adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("acme/tiny", "v1")
    succeed("merge", "acme/tiny", tmp_path / "out", "--out", tmp_path / "merged", "--revision", "v1")
    assert el.models.load(tmp_path / "merged").config.max_position_embeddings == 48


def test_a_file_s_name_cannot_drive_the_terminal(hub, capsys):
    (hub.folder / "model.safetensors").rename(hub.folder / "\x1b[2J.safetensors")
    write_json(hub.folder / "model.safetensors.index.json", {"weight_map": {"w": "\x1b[2J.safetensors"}})
    with pytest.raises(el.CheckpointError, match="not a name that can be downloaded") as caught:
        opened()
    assert "\x1b" not in capsys.readouterr().err + str(caught.value)
