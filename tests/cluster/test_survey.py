import os

import pytest

from cluster import nodes
from cluster.nodes import Sizes, sizes_here

H100 = "81559, 9.0, NVIDIA H100 80GB HBM3"


@pytest.fixture
def sizes_with(tmp_path, monkeypatch):
    """Of a GPU node whose `nvidia-smi` is this script."""
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")

    def of(script):
        (tmp_path / "nvidia-smi").write_text(script)
        (tmp_path / "nvidia-smi").chmod(0o755)
        return sizes_here(has_gpus=True)

    return of


@pytest.mark.parametrize(
    "script",
    [
        "#!/bin/sh\necho 'Failed to initialize NVML: Driver/library version mismatch'; exit 18",
        "#!/bin/sh\necho '[N/A], 12.1, NVIDIA GB10'",
        "#!/bin/sh\nprintf '\\377\\376, \\n'",
        "#!/bin/sh\nexec sleep 60",
        "#!/bin/sh\n",
        "#!/no/such/shell\n",
    ],
)
def test_a_node_whose_nvidia_smi_fails_still_tells_its_host_memory(sizes_with, monkeypatch, script):
    monkeypatch.setattr(nodes, "_PROBE_SECONDS", 0.5)
    assert sizes_with(script) == Sizes(sizes_here(has_gpus=False).host)


def test_a_lost_gpu_does_not_hide_the_others(sizes_with):
    sizes = sizes_with(f"#!/bin/sh\necho 'Unable to determine the device handle for GPU0'; echo {H100}; exit 15")
    assert (sizes.gpu, sizes.bfloat16, sizes.gpu_name) == (81559 * 2**20, True, "NVIDIA H100 80GB HBM3")
