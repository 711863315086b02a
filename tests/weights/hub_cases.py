"""The cases that `test_hub.py` runs, with the client pointed at `hub_server`."""

import getpass
import io
import json
import logging
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import threading
from pathlib import Path

import data_sets
import pytest
import timm
import torch
from hub_server import PART_BYTES, READER, SIGNATURE, WRITER, Hub, Repository
from huggingface_hub import ModelCard, constants
from runs import NARROW, read_json
from safetensors.torch import load, load_file

from coatformer import api
from coatformer.models import VARIANTS
from coatformer.weights.store import open_model

ROOT = Path(__file__).parents[2]
FILES = ["README.md", "config.json", "model.safetensors"]


@pytest.fixture(scope="module")
def server():
    hub = Hub(socket.socket(fileno=int(os.environ["LOOPBACK_HUB_SOCKET"])))
    assert hub.url == constants.ENDPOINT
    threading.Thread(target=hub.serve_forever, daemon=True).start()
    yield hub
    hub.shutdown()


@pytest.fixture(autouse=True)
def hub(server, monkeypatch):
    server.reset()
    shutil.rmtree(constants.HF_HOME, ignore_errors=True)
    monkeypatch.setattr("time.sleep", lambda _: None)  # the client's retry backoff
    return server


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root, runs_by_kind = tmp_path_factory.mktemp("private"), {}
    for kind in ("classify", "mask_rcnn", "upernet"):
        data = data_sets.write_data_set_for_recipe(kind, root / f"{kind}_data")
        run = api.train(f"{kind}_coatformer_n", data=data, size=64, epochs=1, work_dir=root / kind, cfg_options=NARROW)
        runs_by_kind[kind] = run.folder, data
    return runs_by_kind


@pytest.fixture
def model(runs):
    return runs["classify"][0]


def are_state_dicts_equal(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


def add_foreign_repository(hub, directory, **files):
    hub.repositories["them/model"] = Repository(private=False)
    hub.repositories["them/model"].commit({name: (directory / "model" / name).read_bytes() for name in FILES} | files)


@pytest.mark.parametrize("kind", ["classify", "mask_rcnn", "upernet"])
def test_publish_download_round_trip(hub, runs, cli, kind):
    directory, data = runs[kind]
    assert cli("publish", directory, "me/model")[0] == 0
    repository = hub.repositories["me/model"]
    assert (repository.private, len(repository.commits)) == (True, 1)
    stored = {name: (directory / "model" / name).read_bytes() for name in FILES}
    config = json.loads(stored["config.json"])
    del config["split"]["trained"], config["split"]["witnesses"]
    assert repository.files == stored | {
        "README.md": stored["README.md"].replace(b"OWNER/NAME", b"me/model"),
        "config.json": (json.dumps(config, indent=2) + "\n").encode(),
    }
    assert b"hf-hub:me/model" in repository.files["README.md"]
    assert are_state_dicts_equal(open_model("hf-hub:me/model").state_dict, open_model(directory).state_dict)
    status, printed, _ = cli("test", "hf-hub:me/model", "--data", data, "--json")
    assert (status, json.loads(printed)) == (0, pytest.approx(read_json(directory, "metrics.json")))


def test_repository_works_with_timm_predict_and_weights_flag(hub, runs, cli):
    directory, data = runs["classify"]
    api.publish(directory / "epoch_1.pth", "me/model", public=True)
    assert not hub.repositories["me/model"].private
    network = timm.create_model("hf-hub:me/model", pretrained=True)
    assert are_state_dicts_equal(network.state_dict(), load_file(directory / "model/model.safetensors"))
    assert cli("predict", "hf-hub:me/model", data, "--out", "out")[0] == 0
    options = dict(size=48, epochs=1, work_dir="run", cfg_options=NARROW)
    api.train("upernet_coatformer_n", data=runs["upernet"][1], weights="hf-hub:me/model", **options)
    assert re.search(r"Loaded \d+ tensors from hf-hub:me/model", Path("run/train.log").read_text())
    assert "me/model" not in Path("run/model/config.json").read_text() + Path("run/model/README.md").read_text()


def test_publish_leaks_no_path_user_or_token(hub, runs, cli, tmp_path):
    directory, data = runs["classify"]
    options = {"model.teacher.model_name": str(directory), "model.teacher.size": 96} | NARROW
    run = api.train("distill_coatformer_n", data=data, weights=directory, size=32, epochs=1, cfg_options=options)
    (run.folder / "model" / "notes.txt").write_text("not for the Hub")
    status, *printed = cli("publish", run.folder.resolve(), "me/model")
    files = hub.repositories["me/model"].files
    assert (status, sorted(files)) == (0, FILES)
    sent = b"".join([*files.values(), *(body for *_, body in hub.requests)]).decode(errors="ignore") + "".join(printed)
    assert [secret for secret in (directory.parent.name, tmp_path.name, "/tmp", WRITER) if secret in sent] == []
    assert not re.search(rf"\b{getpass.getuser()}\b", (files["README.md"] + files["config.json"]).decode())


@pytest.mark.parametrize(("private", "flags"), [(False, []), (True, ["--public"])])
def test_visibility_mismatch_is_rejected_before_upload(hub, model, cli, private, flags):
    hub.repositories["me/model"] = Repository(private)
    status, _, error = cli("publish", model, "me/model", *flags)
    assert status == 2 and "nothing was uploaded" in error and "--public" in error
    assert [path for _, path, _ in hub.requests] == ["/api/repos/create", "/api/models/me/model"]
    assert hub.repositories["me/model"] == Repository(private)


@pytest.mark.parametrize(
    ("token", "name", "message"),
    [
        ("", "me/model", "hf auth login"),
        (READER, "me/model", "write access"),
        (READER, "me/existing", "write access"),
        ("hf_expired", "me/model", "refused the token"),
        (WRITER, "model", "OWNER/NAME"),
        (WRITER, "me/a model", "a model"),
    ],
)
def test_failed_publish_gives_one_message(hub, model, cli, monkeypatch, token, name, message):
    hub.repositories["me/existing"] = Repository(private=True)
    monkeypatch.setenv("HF_TOKEN", token)
    status, _, error = cli("publish", model, name)
    assert (status, len(error.splitlines()), message in error) == (2, 1, True), error
    assert "hf_" not in error
    assert hub.repositories == {"me/existing": Repository(private=True)}


@pytest.mark.parametrize("card", ["Müller".encode("cp1252"), b"---\nlicense: research: only\n---\n"])
def test_invalid_card_is_rejected_before_repository_creation(hub, model, cli, card):
    shutil.copytree(model / "model", "edited")
    Path("edited/README.md").write_bytes(card)
    status, _, error = cli("publish", "edited", "me/model", "--public")
    assert (status, "README.md must be UTF-8" in error, hub.requests) == (2, True, [])


def test_multipart_transfer_retries_after_disconnects(hub):
    hub.disconnect_count = 2
    api.publish("coatformer_n", "me/model")
    stored = hub.repositories["me/model"].files
    assert len(stored["model.safetensors"]) > 3 * PART_BYTES
    card = ModelCard(stored["README.md"].decode())
    assert card.data.license_name == "research-only" and "For research use only" in card.text
    hub.disconnect_count = 2
    assert are_state_dicts_equal(open_model("hf-hub:me/model").state_dict, open_model("coatformer_n").state_dict)
    assert hub.disconnect_count < 0


def test_persistent_transfer_failure_commits_nothing(hub, model, cli, monkeypatch):
    (console,) = logging.getLogger("huggingface_hub").handlers
    monkeypatch.setattr(console, "stream", io.StringIO())
    for command in (["publish", model, "me/model"], ["publish", "hf-hub:me/model", "me/copy"]):
        hub.disconnect_count, before = 99, [len(repository.commits) for repository in hub.repositories.values()]
        status, _, error = cli(*command)
        assert status == 2 and "the transfer failed" in error and SIGNATURE not in error
        assert sum(len(repository.commits) for repository in hub.repositories.values()) == sum(before)
        hub.disconnect_count = 0
        assert cli(*command)[0] == 0
    assert hub.repositories["me/copy"].files == hub.repositories["me/model"].files
    assert "/storage/" in console.stream.getvalue() and SIGNATURE not in console.stream.getvalue()


def test_revisions_cache_and_offline_mode(hub, runs):
    first = api.publish(runs["classify"][0], "me/model").rpartition("/")[2]
    hub.repositories["me/model"].refs["v1"] = first
    api.publish(runs["upernet"][0], "me/model")
    kinds = [open_model(f"hf-hub:me/model{revision}").spec.kind for revision in ("", "@v1", f"@{first}")]
    assert kinds == ["upernet", "classify", "classify"]
    hub.requests.clear()
    assert timm.create_model("hf-hub:me/model@v1", pretrained=True).num_classes == 2
    assert open_model("hf-hub:me/model").spec.kind == "upernet"
    assert {method for method, *_ in hub.requests} == {"HEAD"}

    hub.requests.clear()
    code = """
from coatformer.weights.store import open_model
print(open_model("hf-hub:me/model").spec.kind, open_model("hf-hub:me/model@v1").spec.kind)
open_model("hf-hub:me/other")
"""
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    result = subprocess.run([sys.executable, "-c", code], env=offline, capture_output=True, text=True)
    assert (result.stdout, hub.requests) == ("upernet classify\n", [])
    assert "not in the cache" in result.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("name", "token", "message"),
    [
        ("me/nothing", WRITER, "no such repository"),
        ("me/model", "", "it is private"),
        ("me/model@v9", WRITER, "no such branch"),
        ("me/pickled", WRITER, "holds no model"),
        ("a/b/c", WRITER, "a/b/c"),
    ],
)
def test_failed_download_gives_one_message(hub, model, cli, monkeypatch, name, token, message):
    api.publish(model, "me/model")
    hub.repositories["me/pickled"] = Repository(private=False)
    config = hub.repositories["me/model"].files["config.json"]
    hub.repositories["me/pickled"].commit({"config.json": config, "pytorch_model.bin": b"never fetched"})
    monkeypatch.setenv("HF_TOKEN", token)
    status, _, error = cli("predict", f"hf-hub:{name}", data_sets.write_noise_image("1.png"), "--out", "out")
    assert (status, len(error.splitlines()), message in error) == (2, 1, True), error


@pytest.mark.parametrize(
    "corrupt_config",
    [
        lambda config: config["heads"]["neck"].update(type="pathlib.Path.touch"),
        lambda config: config["heads"]["neck"].update(init_cfg={"checkpoint": "weights"}),
        lambda config: config["model_args"].update(checkpoint_path="weights"),
        lambda config: config.update(architecture="hf-hub:them/other"),
        lambda config: config.update(kind="../config"),
        lambda config: config["origin"].update(sources=["` <script>"]),
    ],
)
def test_untrusted_config_cannot_reference_code(hub, runs, cli, corrupt_config):
    directory, data = runs["mask_rcnn"]
    config = read_json(directory, "model/config.json")
    corrupt_config(config)
    add_foreign_repository(hub, directory, **{"config.json": json.dumps(config).encode()})
    status, _, error = cli("test", "hf-hub:them/model", "--data", data)
    assert status == 2 and "does not describe a model" in error


def test_only_model_files_are_downloaded(hub, runs, cli):
    directory, data = runs["mask_rcnn"]
    add_foreign_repository(
        hub, directory, **{"config.py": b"open('ran', 'w')", "model/config.json": b"{}", "epoch_1.pth": b""}
    )
    assert cli("test", "hf-hub:them/model", "--data", data)[0] == 0
    assert sorted({path.rpartition("/")[2] for _, path, _ in hub.requests if "/resolve/" in path}) == FILES[1:]


def test_documented_command_publishes_float32_timm_repositories(hub, cli):
    """Only n and S here: T is S without the growing, and B and L are large."""
    page = (ROOT / "docs/weights.md").read_text(encoding="utf-8")
    ((sizes, command),) = re.findall(r"^for size in (.*); do coatformer (.*); done", page, re.MULTILINE)
    assert [f"coatformer_{size}" for size in sizes.split()] == list(VARIANTS)
    for size in "ns":
        words = shlex.split(command.replace("$size", size).replace("OWNER", "me"))
        assert cli(*words)[0] == 0
        files = hub.repositories[words[2]].files
        card = ModelCard(files["README.md"].decode())
        assert card.data.license_name == "research-only" and f'create_model("hf-hub:{words[2]}"' in card.text
        assert "## Results" in card.text and "## Terms" in card.text and ".md" not in card.text
        assert {value.dtype for value in load(files["model.safetensors"]).values()} == {torch.float32, torch.int64}
        pulled = timm.create_model(f"hf-hub:{words[2]}", pretrained=True)
        shipped, images = timm.create_model(words[1], pretrained=True), torch.randn(1, 3, 32, 32)
        assert are_state_dicts_equal(pulled.state_dict(), shipped.state_dict())
        assert torch.equal(pulled.eval()(images), shipped.eval()(images))


@pytest.mark.parametrize(
    ("status", "reason"),
    [(402, "Payment required"), (403, "Storage quota exceeded"), (413, "Too large"), (429, "Slow down")],
)
def test_http_error_reports_status_and_reason(hub, model, cli, monkeypatch, status, reason):
    monkeypatch.setattr("time.sleep", lambda _: None)
    hub.commit_error = status, reason
    error = cli("publish", model, "me/model")[2]
    assert f"{status} ({reason})" in error and "token" not in error and "repeat" not in error
