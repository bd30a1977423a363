"""A coordinator that loses a node after step 3, and is killed in the middle of saving step 6."""

import json
import os
import signal
import sys
from pathlib import Path

import psutil

from jobs import rloo
from tests.clusters import end
from tests.jobs.interruptions import After

if __name__ == "__main__":
    config, folder, node = sys.argv[1], Path(sys.argv[2]), psutil.Process(int(sys.argv[3]))
    faults = {
        1: lambda: (folder.parent / "first-workers.json").write_text((folder / "workers.json").read_text()),
        3: lambda: end([*node.children(recursive=True), node]),
        6: lambda: os.kill(os.getpid(), signal.SIGKILL),
    }
    print(json.dumps(rloo.run(config, {"output_dir": folder}, callbacks=[After(faults)]).summary))
