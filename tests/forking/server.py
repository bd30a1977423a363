"""A fork server for the tests' Ray workers and commands, each of which would otherwise spend seconds on imports.

They stay real processes, of a real Ray. `sitecustomize.py` beside this file hands each new one over to here. Ray reads
its environment as it is imported, so the server imports only the other libraries. For each environment it forks a
second server, which imports Ray, and forks the workers.

Forks share their libraries' start-up and their hash seed, so the tests of the demo and of the wheel start cold.
"""

import fcntl
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from importlib.machinery import PathFinder
from pathlib import Path

FOLDER = Path(__file__).parent
ROOT = FOLDER.parents[1]
VARIABLE = "RLOOM_TEST_FORK_SERVER"
PYTHON = (sys.executable, "-X", "forked")  # takes `-m MODULE` or a script. Without a server, it starts as usual.

GC_THRESHOLD = 20_000  # new objects between collections, in place of 700

_PRELOADED = (
    "datasets",
    "trl.data_utils",
    "scipy.stats",
    "requests",
    "pydantic.v1",
    "starlette.requests",
    "deepspeed.moe.ep_experts",
    "deepspeed.runtime.zero.muon.muon_optimizer",
    "rloom.algorithms.rl.policy",
    "rloom.algorithms.sft.algorithm",
    "rloom.algorithms.reward_model.algorithm",
    "rloom.evaluation.setup",
    "rloom.config.loading",
)
_ACTORS = ("actors.rl", "actors.dpo", "actors.inference")
_KEPT_ENVIRONMENTS = 6


@contextmanager
def serving(within=()):
    """Yields the environment in which processes are forked. `within` goes before the server's command."""
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(address := f"{folder}/socket")
        listener.listen(128)
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
        server = subprocess.Popen([*within, sys.executable, "-m", __name__], stdin=listener, cwd=ROOT, env=environment)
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
    """Through rloom's own code first, which decides what they may import in turn."""
    from rloom.config.schema import ModelSettings
    from rloom.engine.zero import import_deepspeed
    from rloom.models.loading import with_new_adapter
    from tests import tiny

    import_deepspeed()
    tiny.classifier()
    with_new_adapter(tiny.causal(), ModelSettings(model_name_or_path="-", use_peft=True), 0)
    for name in _PRELOADED:
        importlib.import_module(name)
    assert "ray" not in sys.modules


def _enter(request):
    """Take a request's environment. If that has another copy of rloom, forget the checkout's."""
    from rloom.installation import PACKAGES

    os.chdir(request["folder"])
    os.environ.clear()
    os.environ.update(request["environment"])
    sys.path[:] = [request["folder"]] * (request["argv"][0] == "-m") + request["path"]
    found = PathFinder.find_spec("rloom")
    forgotten = ("tests", *(() if found and Path(found.origin).parents[1] == ROOT else PACKAGES))
    for name in [name for name in sys.modules if name.partition(".")[0] in forgotten]:
        del sys.modules[name]


def _run(request, connection, *streams):
    """Take over the streams and the command line of the process at the other end of the connection."""
    import numpy as np
    import torch

    os.setsid()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    # From here on, the kernel kills this process as soon as that one ends.
    fcntl.fcntl(connection, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(connection, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(connection, fcntl.F_SETFL, os.O_ASYNC)
    os.set_inheritable(connection, False)
    gc.freeze()
    gc.enable()
    gc.set_threshold(GC_THRESHOLD)
    torch.seed()  # or ranks would agree on random weights that nobody had seeded
    np.random.seed()
    with suppress(ModuleNotFoundError):
        import planted_faults  # noqa: F401
    is_module = request["argv"][0] == "-m"
    sys.argv = request["argv"][is_module:]
    if is_module:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(sys.argv[0], run_name="__main__")


def _receive(source):
    message, descriptors, *_ = socket.recv_fds(source, 2**18, 4)
    return message and json.loads(message), descriptors


def _close(descriptors):
    for descriptor in descriptors:
        os.close(descriptor)


def _serve_environment(channel):
    """Fork a process for each request on the channel, and send its exit code back. In a fork, return its request."""
    running, sources = {}, [channel]  # each running fork's pid and connection, by a descriptor that tells of its end
    while sources or running:
        for ready in select.select([*sources, *running], [], [])[0]:
            if ready in running:
                pid, connection = running.pop(ready)
                with suppress(OSError):
                    os.write(connection, b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
                _close([ready, connection])
                continue
            request, descriptors = _receive(channel)
            if not request:
                sources.clear()
            elif pid := os.fork():
                running[os.pidfd_open(pid)] = pid, descriptors[0]
                _close(descriptors[1:])
            else:
                channel.close()
                _close([*running, *(connection for _, connection in running.values())])
                return request, *descriptors
    os._exit(0)


def _serve():
    gc.disable()
    _import_libraries()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # no zombies
    listener, channels = socket.socket(fileno=os.dup(0)), {}
    while True:
        connection = listener.accept()[0]
        request, streams = _receive(connection)
        descriptors = [connection.detach(), *streams]
        if request:
            key = json.dumps(request | {"argv": request["argv"][0]}, sort_keys=True)
            if key not in channels:
                channels[key], theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
                if os.fork() == 0:
                    _close([*descriptors, *(own.detach() for own in (listener, *channels.values()))])
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    _enter(request)
                    if request["argv"][0].endswith("default_worker.py"):
                        runpy.run_path(request["argv"][0])  # only its imports
                        for name in _ACTORS:
                            importlib.import_module(name)
                    return _run(*_serve_environment(theirs))
                theirs.close()
            channels[key] = channels.pop(key)  # the most recent goes last
            socket.send_fds(channels[key], [json.dumps(request).encode()], descriptors)
            if len(channels) > _KEPT_ENVIRONMENTS:
                channels.pop(next(iter(channels))).close()
        _close(descriptors)


if __name__ == "__main__":
    _serve()
