"""The same rows in a packed file, in folders and on a hub."""

import gzip
import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlparse

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny import sums, write_rows

from tf_train.config.schema import Eval
from tf_train.data import table
from tf_train.errors import UserError
from tf_train.tasks.catalog import absolute_task, load_tasks
from tf_train.training.data.examples import load_examples

TRAIN, TEST = sums((n, 1) for n in range(4)), sums((n, 9) for n in range(3))


def trained(source):
    pairs = (each.messages for each in load_examples(str(source), "sft", None))
    return [{"problem": asked["content"], "answer": answer["content"]} for asked, answer in pairs]


def scored(source):
    (task,) = load_tasks([str(source)], None, Eval())
    return task.name, [{"problem": each.question, "answer": each.reference} for each in task.problems]


def write_shards(folder, name, rows):
    folder.mkdir(parents=True, exist_ok=True)
    for number, part in enumerate((rows[:2], rows[2:])):
        pd.DataFrame(part).to_parquet(folder / f"{name}-0000{number}-of-00002.parquet")


@pytest.mark.parametrize("name", ["sums.jsonl.gz", "sums.json.GZ", "sums.csv.bz2"])
def test_a_packed_file(tmp_path, name):
    frame, path = pd.DataFrame(TRAIN), tmp_path / name
    if "csv" in name:
        frame.to_csv(path)
    else:
        path.write_bytes(gzip.compress(frame.to_json(orient="records", lines="jsonl" in name).encode()))
    assert (trained(path), scored(path)) == (TRAIN, ("sums", TRAIN))
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(UserError, match="cannot be unpacked"):
        trained(path)


def test_a_folder_of_shards(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_shards(Path("sums.v2"), "part", TRAIN)
    Path("sums.v2/_SUCCESS").touch()
    assert (trained("sums.v2"), scored("sums.v2")) == (TRAIN, ("sums.v2", TRAIN))
    assert absolute_task("sums.v2") == str(tmp_path / "sums.v2")
    write_shards(Path("gsm8k"), "part", TRAIN)
    assert absolute_task("gsm8k") == "gsm8k"


def test_splits_are_never_mixed(tmp_path):
    import datasets

    for name, rows in {"train": TRAIN, "test": TEST}.items():
        write_shards(tmp_path / "clone/data", name, rows)
    splits = datasets.DatasetDict(train=datasets.Dataset.from_list(TRAIN), test=datasets.Dataset.from_list(TEST))
    splits.save_to_disk(tmp_path / "saved")
    for name in ("clone", "saved"):
        assert (trained(tmp_path / name), scored(tmp_path / name)) == (TRAIN, (name, TEST))
    assert trained(tmp_path / "saved/test") == TEST
    next((tmp_path / "saved/test").glob("*.arrow")).unlink()
    with pytest.raises(UserError, match="not a whole save_to_disk folder"):
        trained(tmp_path / "saved/test")


@pytest.mark.parametrize(
    ("files", "said"),
    [
        (["notes.txt"], "holds no .jsonl, .csv or .parquet file"),
        (["test.jsonl", "dev.jsonl"], "has the splits dev, test, and none is train"),
        (["train.jsonl", "more.jsonl"], "more.jsonl is in none"),
        (["main/train.jsonl", "socratic/train.jsonl"], "are not shards of one data set"),
        (["a.json", "a.jsonl"], "are not shards of one data set"),
    ],
)
def test_an_unclear_folder_is_refused(tmp_path, files, said):
    for name in files:
        write_rows(tmp_path / name, TRAIN)
    with pytest.raises(UserError, match=said):
        trained(tmp_path)


@given(texts=st.lists(st.text('a,]}"\\ é😀'), min_size=1), indent=st.none() | st.just(1), ahead=st.integers(2, 40))
def test_a_json_array_is_read_in_pieces(tmp_path_factory, texts, indent, ahead):
    rows, path = [{"n": 1, "text": text} for text in texts], tmp_path_factory.getbasetemp() / "array.json"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(table, "_READ_AHEAD", ahead)
        whole = json.dumps(rows, indent=indent)
        path.write_text(f"\n{whole}\n")
        assert [row.cells for row in table.stream_rows(path, ())] == rows
        for damaged in (whole[:-1], whole[:-1] + ",]", whole + "[]"):
            path.write_text(damaged)
            with pytest.raises(UserError, match="not valid JSON"):
                list(table.stream_rows(path, ()))


class DataSetHub(BaseHTTPRequestHandler):
    """Serves the files in `server.root` as the data set org/sums."""

    def do_GET(self):
        path, root, commit = unquote(urlparse(self.path).path), self.server.root, "1" * 40
        name = path.partition("/resolve/" if "/resolve/" in path else "/tree/")[2].partition("/")[2]
        if "/org/sums" not in path:
            return self.reply(b"{}", 404, {"X-Error-Code": "RepoNotFound"})
        if not (root / name).exists():
            return self.reply(b"{}", 404, {"X-Error-Code": "EntryNotFound"})
        if "/resolve/" in path:
            content = (root / name).read_bytes()
            return self.reply(content, 200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(content).hexdigest()})
        files = [{"type": "file", "path": f.name, "size": f.stat().st_size, "oid": commit} for f in root.iterdir()]
        about = {"id": "org/sums", "sha": commit, "siblings": [{"rfilename": each["path"]} for each in files]}
        return self.reply(json.dumps(files if "/tree/" in path or "paths-info" in path else about).encode())

    do_HEAD = do_GET

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.do_GET()

    def reply(self, body, status=200, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *_):
        pass


FROM_THE_HUB = """
import json
from tf_train.errors import UserError
from tf_train.training.data.examples import load_examples, random_subset

def questions(source, *more):
    try:
        return [each.statement for each in load_examples(source, "sft", None, *more)]
    except UserError as error:
        return str(error)

sources = [["org/sums"], ["org/sums::test"], ["org/sums", random_subset(2, 0)], ["org/absent"]]
print(json.dumps([questions(*each) for each in sources]))
"""


def test_a_data_set_on_a_hub(tmp_path):
    """In a process of its own, since `datasets` reads the hub's address when it is imported."""
    for name, rows in {"train": TRAIN, "test": TEST}.items():
        write_shards(tmp_path / "hub", name, rows)
    with ThreadingHTTPServer(("127.0.0.1", 0), DataSetHub) as server:
        server.root = tmp_path / "hub"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "NO_PROXY": "127.0.0.1"}
        # Otherwise `datasets` reports each download to a server of its own.
        environment |= {"HF_HOME": str(tmp_path / "cache"), "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
        done = subprocess.run([sys.executable, "-c", FROM_THE_HUB], env=environment, capture_output=True, text=True)
        server.shutdown()
    assert done.returncode == 0, done.stderr
    train, test, subset, absent = json.loads(done.stdout)
    assert (train, test) == ([row["problem"] for row in TRAIN], [row["problem"] for row in TEST])
    assert len(set(subset) & set(train)) == len(subset) == 2
    assert "cannot load the data set org/absent from the hub" in absent
