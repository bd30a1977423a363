import pytest
from upath import UPath


@pytest.fixture
def store(tmp_path):
    folder = UPath(f"memory://{tmp_path.name}/run")
    yield folder
    folder.fs.store.clear()


@pytest.fixture(params=["disk", "store"])
def run(request, tmp_path, store):
    """A run's folder of each kind."""
    return UPath(tmp_path / "run") if request.param == "disk" else store
