"""Write `tests/fixtures/released` with the code of release 4b02cc4. In a checkout of that commit:

    PYTHONPATH=. python THIS_TREE/tests/released/make_fixtures.py [PART ...]

A part is `inputs`, `api`, `configs`, `pipeline`, or a name in `cases.RUNS`. With none, it writes all.
"""

import os
import subprocess
import sys
from pathlib import Path

import rloom

RELEASE = "4b02cc42d2b030935cec3f3f16ae5e4c4578e6ec"


def main(parts):
    checkout = Path(rloom.__file__).resolve().parents[1]
    commit = subprocess.check_output(["git", "-C", checkout, "rev-parse", "HEAD"], text=True).strip()
    assert (checkout, commit) == (Path.cwd().resolve(), RELEASE), f"rloom is {rloom.__file__}, at {commit}"
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DS_ACCELERATOR": "cpu"}
    os.environ.pop("RAY_ADDRESS", None)
    # `tests` is a namespace package, so this adds `tests.released` to the release's own.
    sys.path.insert(sys.path.index(str(checkout)) + 1, str(Path(__file__).resolve().parents[2]))

    from cluster.connection import private_ray
    from tests.released import cases
    from tests.released.recording import interface, runs

    plain = {"inputs": runs.inputs, "api": interface.api, "configs": interface.configs, "pipeline": runs.stages}
    parts = parts or [*plain, *cases.RUNS]
    for part in (part for part in parts if part in plain):
        plain[part]()
    if names := [part for part in parts if part not in plain]:
        with private_ray(num_cpus=28, num_gpus=0):
            for name in names:
                runs.record(name)


if __name__ == "__main__":
    main(sys.argv[1:])
