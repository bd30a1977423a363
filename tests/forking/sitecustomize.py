"""Python runs this as it starts. A new Ray worker has `server.py` fork a process in its place, and waits for that."""

import json
import os
import socket
import sys

_address, _prefix = json.loads(os.environ.get("RLOOM_TEST_FORK_SERVER", "[null, null]"))
_argv = sys.orig_argv[1:]
if _prefix == sys.prefix and _argv and _argv[0].endswith("default_worker.py"):  # vLLM may have another Python
    with socket.socket(socket.AF_UNIX) as _server:
        _server.connect(_address)
        socket.send_fds(_server, [b"."], [0, 1, 2])
        _request = {"argv": _argv, "path": sys.path, "folder": os.getcwd(), "environment": dict(os.environ)}  # noqa: PTH109
        _server.sendall(json.dumps(_request).encode() + b"\n")
        _server.recv(1)
    os._exit(0)
