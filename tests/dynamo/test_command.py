"""What `atomlike dynamo` refuses before it loads a model or opens a socket."""

import pytest

from tests.dynamo.fleet import need_dynamo
from tests.support.processes import run


def test_without_the_extra_it_says_what_to_install(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['dynamo'] = None\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    result = run("dynamo", tmp_path, "--enable-admin-routes")
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert "pip install 'atomlike[dynamo]'" in result.stderr
    assert "--enable-admin-routes has no effect" in result.stderr


@pytest.mark.parametrize(
    ("flags", "words"),
    [(["--api-key", "secret"], "would protect nothing"), (["--port", 40000], "up to 32767")],
)
def test_a_flag_that_cannot_work_is_refused(tmp_path, flags, words):
    need_dynamo()
    result = run("dynamo", tmp_path, *flags, env={"DYN_DISCOVERY_BACKEND": "no such backend"})
    assert result.returncode == 1 and words in result.stderr
