"""A real S3 server, MinIO, on loopback."""

import os
import shutil
import subprocess
import time
import urllib.request
from dataclasses import dataclass

import pytest

from tests.clusters import free_port

BUCKET = "runs"
_USER, _PASSWORD, _REGION = "rloom-tests", "not-a-secret", "us-east-1"


@dataclass(frozen=True)
class Store:
    url: str  # an empty prefix
    environment: dict[str, str]  # for a subprocess or a Ray worker; this process has it already


def client_environment(port):
    """It leaves boto nothing to look up, in the user's files or at a cloud's metadata address."""
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": _USER,
        "AWS_SECRET_ACCESS_KEY": _PASSWORD,
        "AWS_DEFAULT_REGION": _REGION,
        "AWS_REGION": _REGION,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }


def use_environment(monkeypatch, environment):
    for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)


def forget_clients():
    """A client reads the environment once, and fsspec keeps its clients."""
    pytest.importorskip("s3fs", reason="needs the extra `s3`").S3FileSystem.clear_instance_cache()


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    """The environment that leads to it."""
    if (program := shutil.which("minio")) is None:
        pytest.skip("`minio` is not on PATH; `make test` fetches it where micromamba is installed")
    forget_clients()
    home, port = tmp_path_factory.mktemp("minio"), free_port()
    (home / "data" / BUCKET).mkdir(parents=True)
    settings = {
        "HOME": str(home),
        "MINIO_ROOT_USER": _USER,
        "MINIO_ROOT_PASSWORD": _PASSWORD,
        "MINIO_SITE_REGION": _REGION,
        "MINIO_UPDATE": "off",
        "MINIO_CALLHOME_ENABLE": "off",
        "MINIO_BROWSER": "off",
    }
    # MinIO also takes this port on ::1, and has no setting against that.
    command = [program, "server", "--quiet", "--address", f"127.0.0.1:{port}", str(home / "data")]
    with (home / "log").open("w") as log, subprocess.Popen(command, env=settings, stdout=log, stderr=log) as server:
        try:
            deadline = time.monotonic() + 60
            while not _is_ready(port):
                assert server.poll() is None and time.monotonic() < deadline, (home / "log").read_text()
                time.sleep(0.1)
            yield client_environment(port)
        finally:
            server.kill()


@pytest.fixture
def store(s3_server, monkeypatch):
    use_environment(monkeypatch, s3_server)
    return Store(f"s3://{BUCKET}/{os.urandom(4).hex()}/run", s3_server)


def _is_ready(port):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(f"http://127.0.0.1:{port}/minio/health/cluster", timeout=2):
            return True
    except OSError:
        return False
