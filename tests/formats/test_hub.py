"""The real hub client against a hub that this file serves on the loopback interface."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants, hf_hub_download

import einloom as el
from einloom._formats.sources import open_checkpoint
from tests.support.checkpoints import random_weights, split_weights, write_checkpoint

COMMIT = "0123456789" * 4


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append(path)
        name = path.split("/", 5)[-1]
        if hub.broken:
            self.reply(400)
        elif path == "/api/models/acme/tiny":
            siblings = [{"rfilename": file.relative_to(hub.folder).as_posix()} for file in hub.folder.rglob("*.*")]
            self.reply(200, json.dumps({"id": "acme/tiny", "sha": COMMIT, "siblings": siblings}).encode())
        elif not path.startswith("/acme/tiny/resolve/"):
            self.reply(404, error="RepoNotFound")
        elif hub.gated:
            self.reply(401, error="GatedRepo")
        elif (hub.folder / name).exists():
            self.reply(200, (hub.folder / name).read_bytes())
        else:
            self.reply(404, error="EntryNotFound")

    do_HEAD = do_GET

    def reply(self, status, body=b"", error=None):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        self.send_header("X-Repo-Commit", COMMIT)
        if error:
            self.send_header("X-Error-Code", error)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.folder, server.requests, server.gated, server.broken = write_checkpoint(tmp_path / "tiny"), [], False, False
    endpoint = f"http://127.0.0.1:{server.server_port}"
    for name, value in {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def opened(source="acme/tiny", check_config=lambda config: ["tokenizer.json"]):
    return open_checkpoint(source, check_config)


def files_asked_for(hub):
    return {path.rpartition("/")[2] for path in hub.requests if "/resolve/" in path}


def test_downloads_only_what_is_needed_and_says_so_on_stderr(hub, capsys):
    for name in ("pytorch_model.bin", "consolidated.safetensors", "modeling.py", "README.md"):
        (hub.folder / name).write_text("not needed")
    assert opened().map_weights().keys() == random_weights().keys()
    assert files_asked_for(hub) == {"config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"}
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
    assert files_asked_for(hub) == {"config.json"}


def test_gated(hub):
    hub.gated = True
    with pytest.raises(el.CheckpointError, match=r"acme/tiny is gated: accept its terms.*hf auth login"):
        opened()


def test_missing(hub):
    with pytest.raises(el.CheckpointError, match=r"acme/typo is neither a folder nor.*check the spelling"):
        opened("acme/typo")
    with pytest.raises(el.CheckpointError, match="nor a valid Hugging Face id"):
        opened("acme/a..b")


@pytest.mark.parametrize(("name", "message"), [("pytorch_model.bin", "pickle"), ("tiny-q8_0.gguf", "GGUF")])
def test_weights_in_another_format_are_not_downloaded(hub, name, message):
    (hub.folder / "model.safetensors").rename(hub.folder / name)
    with pytest.raises(el.CheckpointError, match=message):
        opened()
    assert files_asked_for(hub) == set()


def test_a_failing_hub_and_offline_mode(hub, monkeypatch):
    hub.broken = True
    with pytest.raises(el.CheckpointError, match=r"cannot download acme/tiny .*check the connection"):
        opened()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(el.CheckpointError, match="HF_HUB_OFFLINE is set"):
        opened()
