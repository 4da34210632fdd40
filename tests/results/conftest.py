import pytest


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, computed):
    monkeypatch.chdir(tmp_path)
