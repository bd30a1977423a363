"""Python runs this as it starts. It has `server.py` fork a process in this one's place, and waits for that.

It does so for each new Ray worker, and for any command with the option `-X forked`.
"""

import json
import os
import socket
import sys

_address, _prefix = json.loads(os.environ.get("RLOOM_TEST_FORK_SERVER", "[null, null]"))
_asked = "forked" in sys._xoptions
_argv = sys.orig_argv[3 if _asked else 1 :]
_is_worker = _argv and _argv[0].endswith("default_worker.py")
if _prefix == sys.prefix and (_asked or _is_worker):  # vLLM may have another Python
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as _server:
        _server.connect(_address)
        _request = {"argv": _argv, "path": sys.path, "folder": os.getcwd(), "environment": dict(os.environ)}  # noqa: PTH109
        socket.send_fds(_server, [json.dumps(_request).encode()], [0, 1, 2])
        _code = int(_server.recv(8) or 1)
    if _code < 0:
        os.kill(os.getpid(), -_code)
    os._exit(_code)
