import pytest

from tf_train.cli import execute


@pytest.fixture
def export(tmp_path, monkeypatch, capsys):
    """`export(*keys)` exports from the run `out`, from within `tmp_path`, and returns what it said."""
    monkeypatch.chdir(tmp_path)

    def export(*keys, status=0):
        capsys.readouterr()
        result = execute(["export", "out=out", *map(str, keys)])
        said = "".join(capsys.readouterr())
        assert result == status, said
        return said

    return export
