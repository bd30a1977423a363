import pytest


@pytest.fixture(scope="module")
def ray_cluster(cluster):
    """The session's Ray, which each job joins."""
