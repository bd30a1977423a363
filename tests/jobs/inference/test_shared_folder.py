import pytest

from cluster.checks import check_shared_folder
from rloom.errors import UserError

pytestmark = pytest.mark.ray


def test_a_folder_that_a_node_cannot_see_is_refused_before_any_row(run, monkeypatch, tmp_path):
    def as_on_another_disk(groups, file):
        file.unlink()
        check_shared_folder(groups, file)

    monkeypatch.setattr("actors.inference.check_shared_folder", as_on_another_disk)
    with pytest.raises(UserError, match=r"on node 127\.0\.0\.1 cannot see"):
        run("sample", [{"prompt": "a", "completion": " b"}], output_dir=tmp_path / "run")
    assert not (tmp_path / "run/results.jsonl").exists()
