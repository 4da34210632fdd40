import pytest
from trainers import write_task

from tf_train.cli import execute


@pytest.fixture
def evaluate(tmp_path, monkeypatch, capsys, computed):
    """`evaluate(*keys)` scores one problem into `out`, from within `tmp_path`, and returns what it said."""
    monkeypatch.chdir(tmp_path)
    write_task(tmp_path)

    def evaluate(*keys, status=0):
        computed.clear()
        capsys.readouterr()
        result = execute(["eval", "out=out", "tasks=[pick.jsonl]", *map(str, keys)])
        said = "".join(capsys.readouterr())
        assert result == status, said
        evaluate.steps = [job.checkpoint.step for job in computed]
        return said

    return evaluate
