"""Hub ids and revisions, through the real hub client, against a hub on loopback."""

import hashlib
import json
import re
import shutil
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from pathlib import Path
from urllib.parse import unquote, urlparse

import pytest
from huggingface_hub import constants, hf_hub_download
from tiny import change_tensors, make_adapter, make_model
from trainers import plain_scores, stored_scores

from tf_train import load_outcomes
from tf_train.checkpoints.base_model import find_model
from tf_train.checkpoints.hub import HubName, look_up, revisions
from tf_train.checkpoints.weights import fingerprint_weights
from tf_train.data.sources import DataSet
from tf_train.errors import UserError


def commit(folder):
    return hashlib.sha1(str(folder).encode()).hexdigest()


def described(path):
    content = path.read_bytes()
    lfs = {"size": len(content), "sha256": hashlib.sha256(content).hexdigest(), "pointerSize": 130}
    entry = {"rfilename": path.name, "path": path.name, "type": "file", "size": len(content)}
    entry |= dict.fromkeys(["blobId", "oid"], hashlib.sha1(content).hexdigest())
    return entry | ({"lfs": lfs | {"oid": lfs["sha256"]}} if path.suffix == ".safetensors" else {})


class Hub(BaseHTTPRequestHandler):
    """Serves `root/org/name/revision/file`."""

    def do_GET(self):
        path = unquote(urlparse(self.path).path).removeprefix("/datasets")
        found = re.fullmatch(r"(/api/models)?/([^/]+/[^/]+)(?:/(refs|revision|resolve|tree)/?([^/]*)/?(.*))?", path)
        _, repo, kind, revision, name = found.groups()
        if refusal := self.server.refuse(kind or "revision"):
            return self.reply(b"{}", *refusal)
        folders = sorted((self.server.root / repo).glob("*"))
        folder = next((each for each in folders if (revision or "main") in (each.name, commit(each))), None)
        folder = self.server.moved.get(revision, folder)
        if kind == "refs" and folders:
            refs = [{"name": f.name, "ref": f"refs/heads/{f.name}", "targetCommit": commit(f)} for f in folders]
            return self.reply(json.dumps({"branches": refs, "tags": [], "converts": []}).encode())
        if folder is None:
            return self.reply(b"{}", 404, {"X-Error-Code": "RepoNotFound"})
        if kind == "resolve" and not (folder / name).exists():
            return self.reply(b"{}", 404, {"X-Error-Code": "EntryNotFound"})
        if kind == "resolve":
            self.server.downloads += [folder.name] * (self.command == "GET" and name.endswith("safetensors"))
            content = (folder / name).read_bytes()
            return self.reply(
                content, 200, {"X-Repo-Commit": commit(folder), "ETag": hashlib.sha256(content).hexdigest()}
            )
        files = [described(each) for each in folder.iterdir()]
        siblings = [{"rfilename": each["path"]} for each in files] if self.server.is_mirror else files
        model = {"id": repo, "sha": self.server.listed_commit or commit(folder), "siblings": siblings}
        return self.reply(json.dumps(files if kind == "tree" else model).encode())

    do_HEAD = do_GET

    def reply(self, body, status=200, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, server.downloads, address = tmp_path / "hub", [], f"http://127.0.0.1:{server.server_port}"
        server.is_mirror, server.listed_commit, server.moved = False, None, {}
        server.refuse = lambda kind: None
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_a_list_of_ids_with_one_that_does_not_exist(hub, evaluate, model, computed):
    make_model(hub.root / "org/m-7B/main")
    folders = {step: make_model(hub.root / f"org/m-7B_4k_step_{step}/main", seed=step) for step in (32, 64, 256)}
    on_disk = []
    computed.interfere = lambda _: on_disk.append(len(list(Path("out").rglob("*.safetensors"))))
    listed = ",".join(f"org/m-7B_4k_step_{step}" for step in (256, 32, 96, 64))
    said = evaluate(f"checkpoints=[{listed}]", "model=org/m-7B", "eval.scratch_gb=0", status=2)
    assert "step 96 is not scored: org/m-7B_4k_step_96" in said
    assert stored_scores("out") == {
        s: pytest.approx(plain_scores(model, f), abs=1e-4) for s, f in ({0: model} | folders).items()
    }
    assert max(on_disk) == 1
    assert [path.parts[1] for path in Path().rglob("*.safetensors") if path.parts[0] != "hub"] == ["models--org--m-7B"]
    assert load_outcomes("out").weights.iloc[1] == fingerprint_weights(folders[32]), (
        "a local copy is the same checkpoint"
    )
    evaluate(status=2)
    assert len(hub.downloads) == 4


@pytest.mark.parametrize(
    ("name", "folder"), [("org/{}_step_{}", "org/{}_step_{}/main"), ("org/{}@step{}", "org/{}/step{}")]
)
def test_more_ids_join_a_run_only_if_they_are_of_its_training(hub, evaluate, model, name, folder):
    for seed, (training, step) in enumerate([("a", 10), ("a", 20), ("b", 30)], 1):
        make_model(hub.root / folder.format(training, step), seed=seed)
    evaluate(f"checkpoints=[{name.format('a', 10)}]", f"model={model}")
    assert "outcomes of other checkpoints" in evaluate(f"checkpoints=[{name.format('b', 30)}]", status=2)
    evaluate(f"checkpoints=[{name.format('a', 20)}]")
    evaluate("eval.system_prompt=Hello")
    assert sorted(evaluate.steps) == [0, 10, 20]


def test_revisions_as_pythia_and_olmo_name_them(hub, evaluate, model, monkeypatch):
    names = ["main", "step0", "step8", "step1000", "stage2-step8-tokens4B"]
    folders = [make_model(hub.root / "org/m" / name, seed=seed) for seed, name in enumerate(names)]
    assert "are both step 8" in evaluate("checkpoints=org/m", status=2)
    evaluate("checkpoints=org/m@step*", "eval.steps=[1000]")
    assert hub.downloads == ["step0", "step1000"]
    assert stored_scores("out") == {
        0: pytest.approx(plain_scores(model, folders[1])),
        1000: pytest.approx(plain_scores(model, folders[3])),
    }
    assert load_outcomes("out").kind.tolist() == ["base", "trained"]

    evaluate("checkpoints=org/m@stage2-*", "model=org/m@step8", "out=b")
    assert stored_scores("b") == {
        0: pytest.approx(plain_scores(model, folders[2])),
        8: pytest.approx(plain_scores(model, folders[4])),
    }
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    evaluate("checkpoints=org/m@step8*", "out=c")  # from the cache, where `model=` left it
    assert stored_scores("c") == {8: stored_scores("b")[0]}


def test_a_mirror_that_lists_no_checksums(hub, evaluate, model):
    hub.is_mirror = True
    folders = {step: make_model(hub.root / f"org/m/step{step}", seed=step) for step in (1, 2)}
    evaluate("checkpoints=org/m")
    assert stored_scores("out") == {step: pytest.approx(plain_scores(model, each)) for step, each in folders.items()}
    assert load_outcomes("out").weights.tolist() == [fingerprint_weights(each) for each in folders.values()]


def test_a_mirror_that_lists_a_model_at_another_commit_than_its_files(hub):
    hub.listed_commit = "0" * 40
    folder = make_model(hub.root / "org/m/main")
    base = find_model("org/m", "model")
    assert (base.revision, base.fingerprint) == (commit(folder), fingerprint_weights(folder))


def test_a_run_resumes_offline_from_a_cache_filled_file_by_file(hub, monkeypatch):
    folder = make_model(hub.root / "org/m/main")
    for path in folder.iterdir():
        hf_hub_download("org/m", path.name)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    first = find_model("org/m", "model")
    assert find_model("org/m", "model", first.revision) == first
    assert first.fingerprint == fingerprint_weights(folder)


def test_an_adapter_on_the_hub_is_no_base_model(hub, model):
    make_adapter(hub.root / "org/lora/main", model, 0)
    with pytest.raises(UserError, match="If it is an adapter, set model= to its base"):
        find_model("org/lora", "model")


def test_a_checkpoint_stays_at_its_commit_and_a_finished_sweep_needs_no_hub(hub, evaluate, model, monkeypatch):
    folders = {step: make_model(hub.root / f"org/m/step{step}", seed=step) for step in (1, 2)}
    expected = {step: pytest.approx(plain_scores(model, folder), abs=1e-4) for step, folder in folders.items()}
    change_tensors(folders[2], lambda tensors: {f"_orig_mod.{name}": each for name, each in tensors.items()})
    evaluate("checkpoints=org/m@step*")
    hub.moved["step1"] = make_model(hub.root / "org/m/newer", seed=3)
    assert "already done" in evaluate()
    evaluate("eval.dtype=bfloat16")
    assert hub.downloads == ["step1", "step2"] * 2
    evaluate()

    shutil.rmtree(constants.HF_HUB_CACHE)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "already done" in evaluate("checkpoints=org/m@step*")
    assert stored_scores("out") == expected
    assert "cannot be fetched from the hub" in evaluate("eval.dtype=float16", status=2)


def test_a_checkpoint_that_gave_no_outcome_may_be_mended_on_the_hub(hub, evaluate, model):
    change_tensors(make_model(hub.root / "org/m/step1"), lambda tensors: {k: v / 0 for k, v in tensors.items()})
    assert "not a number" in evaluate("checkpoints=org/m", status=2)
    hub.moved["step1"] = make_model(hub.root / "org/m/mended", seed=1)
    evaluate()
    assert stored_scores("out") == {1: pytest.approx(plain_scores(model, hub.moved["step1"]))}


@pytest.fixture
def waited(monkeypatch):
    seconds = []
    monkeypatch.setattr(time, "sleep", seconds.append)
    return seconds


def refuse_requests(hub, kinds, numbers, status, headers):
    counter = count(1)
    hub.refuse = lambda kind: (status, headers) if kind in kinds and next(counter) in numbers else None


@pytest.mark.parametrize("status", [429, 503])
def test_whichever_requests_a_busy_hub_refuses_every_file_arrives(hub, waited, tmp_path, status):
    folder = make_model(hub.root / "org/m/main")
    files = {path.name for path in folder.iterdir()}
    for first in range(1, 8):
        for kinds in (("resolve",), ("refs", "revision", "tree")):
            shutil.rmtree(constants.HF_HUB_CACHE, ignore_errors=True)
            refuse_requests(hub, kinds, [first, first + 1], status, {})
            assert {path.name for path in find_model("org/m", "model").folder.iterdir()} == files
            shutil.rmtree(constants.HF_HUB_CACHE)
            assert revisions("org/m") == ["main"]
            look_up(HubName("org/m"))[1].write(copy := tmp_path / f"{first}-{kinds[0]}", "float32")
            assert {path.name for path in copy.iterdir()} >= files


@pytest.mark.parametrize(("headers", "seconds"), [({"Retry-After": 40}, 40), ({"RateLimit": '"api";r=0;t=20'}, 21)])
def test_the_wait_is_what_the_hub_asks_for(hub, waited, capsys, headers, seconds):
    make_model(hub.root / "org/m/main")
    refuse_requests(hub, ["revision"], [1], 429, headers)
    assert look_up(HubName("org/m"))[1].files == ("model.safetensors",)
    assert sum(waited) == seconds
    assert f"again in {seconds} s" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("status", "headers", "seconds", "words"),
    [
        (429, {}, 15, "too many requests from here (HTTP 429). Repeat the command later, or log in"),
        (429, {"Retry-After": 3600}, 0, "Repeat the command in 3,600 s"),
        (502, {}, 15, "the hub is failing (HTTP 502). Repeat the command later."),
    ],
)
def test_a_hub_that_stays_busy_is_not_blamed_on_the_name(hub, waited, status, headers, seconds, words):
    hub.refuse = lambda kind: (status, headers)
    with pytest.raises(UserError, match=f"model=org/m cannot be fetched now: .*{re.escape(words)}"):
        find_model("org/m", "model")
    assert sum(waited) == seconds


def test_the_cache_serves_where_the_hub_is_busy_or_cannot_be_reached(hub, waited, monkeypatch):
    make_model(hub.root / "org/m/main")
    base = find_model("org/m", "model")
    hub.refuse = lambda kind: (429, {})
    assert find_model("org/m", "model") == base
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        assert revisions("org/m") == ["main"]
        assert look_up(HubName("org/m")) == (base.folder, None)
    assert not waited


def test_a_data_set_is_waited_for_too(hub, waited, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_ENDPOINT", constants.ENDPOINT)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
    hub.refuse = lambda kind: (429, {})
    with pytest.raises(UserError, match="the data set org/rows cannot be fetched now: the hub has had too many"):
        DataSet("rows", "org/rows")._from_hub("test", range)
