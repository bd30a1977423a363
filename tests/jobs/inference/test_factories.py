"""What a factory in a real worker gets from the coordinator."""

import pytest

from actors import reward
from rloom.errors import UserError

pytestmark = pytest.mark.ray

ROWS = [{"prompt": "the film", "response": " was good"}]
FACTORY = """
import weighing

def make(api_key):
    return lambda completions: [weighing.FACTOR * len(api_key)] * len(completions)
"""


def test_a_worker_gets_the_coordinators_variable_and_modules(run, tmp_path, monkeypatch):
    (tmp_path / "grader.py").write_text(FACTORY)
    (tmp_path / "weighing.py").write_text("FACTOR = 3")
    entry = {"name": f"{tmp_path}/grader.py:make", "kwargs": {"api_key": "${env:GRADER_KEY}"}}
    settings = {"reward_funcs": [entry], "reward_model_name_or_path": None}
    with pytest.raises(UserError, match="GRADER_KEY, which is not set"):
        run("score", ROWS, **settings)

    def read_and_remove(entries, sources_of=reward.sources_of):
        sources = sources_of(entries)
        (tmp_path / "weighing.py").unlink()  # as on another node
        return sources

    monkeypatch.setattr(reward, "sources_of", read_and_remove)
    monkeypatch.setenv("GRADER_KEY", "hush")  # the workers were started without it
    result = run("score", ROWS, **settings)
    assert result.rows[0]["reward"] == 12
    assert not any(b"hush" in file.read_bytes() for file in result.folder.rglob("*") if file.is_file())
