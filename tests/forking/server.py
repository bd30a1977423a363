"""A fork server for the tests' Ray workers, each of which would otherwise spend seconds importing libraries.

The workers stay real processes of a real Ray. `sitecustomize.py` beside this file hands each new one over to here.
Forks share their libraries' start-up and their hash seed, so the tests of the demo and of two nodes start cold.
"""

import fcntl
import gc
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

FOLDER = Path(__file__).parent
VARIABLE = "RLOOM_TEST_FORK_SERVER"


@contextmanager
def serving():
    """Yields the environment in which a new Ray's workers are forked."""
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address := f"{folder}/socket")
        listener.listen(128)
        environment = os.environ | {"OMP_NUM_THREADS": "1", "GOMP_SPINCOUNT": "10000", "CUDA_VISIBLE_DEVICES": ""}
        command = [sys.executable, "-m", __name__]
        server = subprocess.Popen(command, stdin=listener, cwd=FOLDER.parents[1], env=environment)
        listener.close()
        try:
            path = python_path(*filter(None, [os.environ.get("PYTHONPATH")]))
            yield {VARIABLE: json.dumps([address, sys.prefix]), "PYTHONPATH": path}
        finally:
            server.kill()
            server.wait()


def python_path(*folders):
    return os.pathsep.join(map(str, [*folders, FOLDER]))


def _import_libraries():
    """Through rloom's own code, which decides what they may import in turn. rloom itself is then forgotten."""
    from rloom.config.schema import ModelSettings
    from rloom.engine.zero import import_deepspeed
    from rloom.installation import PACKAGES
    from rloom.models.loading import with_new_adapter
    from tests import tiny

    import_deepspeed()
    tiny.classifier()
    with_new_adapter(tiny.causal(), ModelSettings(model_name_or_path="-", use_peft=True), 0)
    for name in [name for name in sys.modules if name.partition(".")[0] in (*PACKAGES, "tests")]:
        del sys.modules[name]
    assert "ray" not in sys.modules  # it reads each worker's environment as it is imported
    gc.freeze()


def _become_worker(connection):
    """Take over the streams, the environment and the command line of the process at the other end."""
    import numpy as np
    import torch

    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for number, stream in enumerate(socket.recv_fds(connection, 1, 3)[1]):
        os.dup2(stream, number)
        os.close(stream)
    request = json.loads(connection.makefile().readline())
    # From here on, the kernel kills this process as soon as that one ends.
    fcntl.fcntl(connection, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(connection, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(connection, fcntl.F_SETFL, os.O_ASYNC)
    os.chdir(request["folder"])
    os.environ.clear()
    os.environ.update(request["environment"])
    sys.argv, sys.path[:] = request["argv"], request["path"]
    torch.seed()  # or ranks would agree on random weights that nobody had seeded
    np.random.seed()
    with suppress(ModuleNotFoundError):
        import planted_faults  # noqa: F401
    runpy.run_path(sys.argv[0], run_name="__main__")


def _serve():
    _import_libraries()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # no zombies
    listener = socket.socket(fileno=os.dup(0))
    while True:
        connection, _ = listener.accept()
        if os.fork() == 0:
            listener.close()
            return _become_worker(connection)
        connection.close()


if __name__ == "__main__":
    _serve()
