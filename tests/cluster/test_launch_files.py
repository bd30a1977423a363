"""The launch files, as far as they can be checked with no cluster. Nothing here starts Ray or opens a connection."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import time
import tomllib
from contextlib import suppress
from pathlib import Path

import jsonschema
import psutil
import pytest
import ray
import yaml
from ray.runtime_env import RuntimeEnv

from jobs.commands import SCHEMAS
from rloom.config.flags import parse_flags
from rloom.config.loading import load_config

ROOT = Path(__file__).parents[2]
SLURM = ROOT / "cluster/slurm.sbatch"
STOP_WAIT = "RAY_JOB_STOP_WAIT_TIME_S"


def read(name):
    return (ROOT / name).read_text(encoding="utf-8")


PINS = dict(re.findall(r"^(\S+)==(\S+)$", read("constraints.txt"), re.MULTILINE))
PROJECT = tomllib.loads(read("pyproject.toml"))
RUNTIME_ENV = yaml.safe_load(read("configs/runtime-env.yaml"))
LAUNCHER = yaml.safe_load(read("cluster/ray-cluster.yaml"))
RAYJOB = yaml.safe_load(read("cluster/rayjob.yaml"))["spec"]
CLUSTER = RAYJOB["rayClusterSpec"]
PODS = [group["template"]["spec"] for group in (CLUSTER["headGroupSpec"], *CLUSTER["workerGroupSpecs"])]
DOCKERFILE = re.findall(r"^([A-Z]+) (.*)$", read("cluster/Dockerfile").replace("\\\n", ""), re.MULTILINE)


def instructions(kind):
    return [arguments for name, arguments in DOCKERFILE if name == kind]


def config_of(words):
    """What rloom makes of a command line."""
    name, *flags = words[1:] if words[0] == "rloom" else [words[2].removeprefix("jobs."), *words[3:]]
    schema = SCHEMAS[name]
    return load_config(schema, *parse_flags(schema, flags, name, ""))


def test_ray_accepts_the_runtime_env():
    # Ray would take a misspelt key for a plugin's.
    assert set(RUNTIME_ENV) <= RuntimeEnv.known_fields
    for settings in (RUNTIME_ENV, yaml.safe_load(RAYJOB["runtimeEnvYAML"])):
        assert RuntimeEnv(**settings).env_vars() == settings["env_vars"]


def test_the_launcher_file_fits_rays_schema():
    schema = json.loads((Path(ray.__file__).parent / "autoscaler/ray-schema.json").read_text(encoding="utf-8"))
    assert [error.message for error in jsonschema.Draft7Validator(schema).iter_errors(LAUNCHER)] == []


@pytest.mark.parametrize(("linter", "file"), [("shellcheck", SLURM), ("hadolint", ROOT / "cluster/Dockerfile")])
def test_the_linter_has_no_complaint(linter, file):
    if shutil.which(linter) is None:
        pytest.skip(f"{linter} is not on PATH")
    result = subprocess.run([linter, file], capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stdout) == (0, ""), result.stderr


def test_slurm_reads_every_directive():
    """sbatch stops looking at the first command."""
    lines = SLURM.read_text(encoding="utf-8").splitlines()
    first_command = next(number for number, line in enumerate(lines) if line and not line.startswith("#"))
    assert max(number for number, line in enumerate(lines) if line.startswith("#SBATCH")) < first_command


def test_versions_are_the_tested_ones():
    assert CLUSTER["rayVersion"] == PINS["ray"]
    [base] = instructions("FROM")
    assert base.startswith(f"python:{PROJECT['project']['requires-python'].removeprefix('>=')}-")
    installs = [command for command in instructions("RUN") if "pip install" in command]
    assert installs
    assert all(
        re.search(r"--constraint constraints(-vllm)?\.txt", command) and "==" not in command for command in installs
    )


def test_the_image_gets_all_that_the_wheel_needs():
    rules = [line for line in read(".dockerignore").splitlines() if not line.startswith("#")]
    assert rules[0] == "*"
    admitted = {path for rule in rules if rule.startswith("!") for path in ROOT.glob(rule[1:])}
    packages = PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    needed = [
        ROOT / name
        for name in ("pyproject.toml", "constraints.txt", "constraints-vllm.txt", PROJECT["project"]["readme"])
    ]
    needed += [*ROOT.glob("configs/*"), *(path for name in packages for path in ROOT.glob(f"{name}/**/*.py"))]
    assert [path for path in needed if admitted.isdisjoint([path, *path.parents])] == []
    extras = ",".join(re.findall(r"\.\[(.*)\]", "\n".join(instructions("RUN"))))
    assert set(extras.split(",")) <= set(PROJECT["project"]["optional-dependencies"])


def test_the_rayjob_runs_a_recipe_of_the_image_into_a_folder_that_all_pods_share():
    [checkout] = instructions("WORKDIR")
    config = config_of([word.replace(checkout, str(ROOT)) for word in shlex.split(RAYJOB["entrypoint"])])
    for pod in PODS:
        [container] = pod["containers"]
        assert container["image"] == LAUNCHER["docker"]["image"]
        claims = {volume["name"] for volume in pod["volumes"] if "persistentVolumeClaim" in volume}
        shared = [mount["mountPath"] for mount in container["volumeMounts"] if mount["name"] in claims]
        assert any(Path(config.output_dir).is_relative_to(folder) for folder in shared)


def test_the_image_has_what_nccl_loads_for_rdma_and_looks_where_gke_mounts_the_driver():
    [packages] = [command.split() for command in instructions("RUN") if "apt-get install" in command]
    assert {"libibverbs1", "ibverbs-providers"} <= set(packages)
    variables = dict(word.split("=") for line in instructions("ENV") for word in line.split())
    assert "/usr/local/nvidia/lib64" in variables["LD_LIBRARY_PATH"].split(":")
    assert "/usr/local/nvidia/bin" in variables["PATH"].split(":")
    assert "NVIDIA_VISIBLE_DEVICES" not in variables


@pytest.mark.parametrize("has_rdma", [True, False])
def test_ray_up_passes_the_rdma_device_only_on_a_machine_that_has_one(tmp_path, has_rdma):
    device = str(tmp_path if has_rdma else tmp_path / "missing")
    options = " ".join(LAUNCHER["docker"]["run_options"]).replace("/dev/infiniband", device)  # Ray joins them so
    words = subprocess.check_output(["bash", "-c", f"echo {options}"], text=True, timeout=30).split()
    assert [word for word in words if word.startswith("--device")] == [f"--device={device}"] * has_rdma
    assert {"--ulimit=memlock=-1", "--cap-add=IPC_LOCK"} <= set(words)
    assert all(word.startswith("--") for word in words)


def test_the_rayjob_asks_for_rdma_only_once_its_marks_are_removed():
    assert "rdma" not in json.dumps(RAYJOB).lower()
    enabled = yaml.safe_load(read("cluster/rayjob.yaml").replace("#RDMA ", ""))["spec"]["rayClusterSpec"]
    [container] = enabled["workerGroupSpecs"][0]["template"]["spec"]["containers"]
    assert [name for name in container["resources"]["limits"] if name.startswith("rdma/")]
    assert container["securityContext"] == {"capabilities": {"add": ["IPC_LOCK"]}}


def test_authentication_is_on_and_no_file_sets_a_token():
    assert LAUNCHER["auth_mode"] == CLUSTER["authOptions"]["mode"] == "token"
    variables = [variable for pod in PODS for variable in pod["containers"][0]["env"]]
    assert all("secretKeyRef" in variable["valueFrom"] for variable in variables if "TOKEN" in variable["name"])
    in_the_clear = [RUNTIME_ENV, LAUNCHER, RAYJOB["runtimeEnvYAML"], DOCKERFILE]
    assert "TOKEN" not in json.dumps(in_the_clear)


def test_every_grace_period_outlasts_the_time_to_stop():
    wait = RUNTIME_ENV["env_vars"][STOP_WAIT]
    assert yaml.safe_load(RAYJOB["runtimeEnvYAML"])["env_vars"][STOP_WAIT] == wait
    assert f"--env={STOP_WAIT}={wait}" in LAUNCHER["docker"]["run_options"]
    [warning] = re.findall(r"^#SBATCH --signal=B:USR1@(\d+)$", SLURM.read_text(encoding="utf-8"), re.MULTILINE)
    assert min(int(warning), *(pod["terminationGracePeriodSeconds"] for pod in PODS)) > int(wait) > 60
    head_hook = PODS[0]["containers"][0]["lifecycle"]["preStop"]["exec"]["command"]
    assert [word for word in head_hook if not word.startswith("--address")] == ["ray", "job", "stop", RAYJOB["jobId"]]


# Each stand-in first records its call, with tabs between the words.
RECORD = '#!/usr/bin/env bash\n(IFS=$\'\\t\'; echo "${0##*/}$IFS$*" >>"$STATE/calls")\n'
STAND_INS = {
    "scontrol": "printf '%s\\n' $NODES",
    "sleep": 'exec "$REAL_SLEEP" 0.01',
    "srun": """
        node=$(grep -o 'nodelist=[a-z]*' <<<"$*" | cut -d= -f2)
        [[ $node != "$BROKEN" ]] || exit 1
        echo "$(ulimit -S -l) $(ulimit -H -l)" >"$STATE/memlock"
        [[ $node == "$UNREACHABLE" ]] || echo "$RAY_AUTH_MODE $RAY_AUTH_TOKEN" >"$STATE/joined-$node"
        echo $$ >>"$STATE/steps"
        exec "$REAL_SLEEP" 60""",
    "ray": """
        case "$1 $2" in
        "get-auth-token --generate") printf made-up-token ;;
        "list nodes") for node in "$STATE"/joined-*; do [[ -e $node ]] && printf '{"node_id": "0"}, ' || exit 1; done ;;
        "job submit")
            echo "$RAY_API_SERVER_ADDRESS $RAY_ADDRESS" $(cd "$STATE"; echo joined-*) >"$STATE/submitted"
            [[ -z $JOB_EXIT ]] || exit "$JOB_EXIT"
            exec "$REAL_SLEEP" 60 ;;
        "job stop") "$REAL_SLEEP" 0.05; kill -0 $(cat "$STATE/steps") && touch "$STATE/stopped-with-ray-up" ;;
        esac""",
    "pgrep": '(($(grep -c ^pgrep "$STATE/calls") < 3))',
}


class Machine:
    """Runs a script among the stand-ins, as Slurm would on `b` of the nodes `a`, `b` and `c`."""

    def __init__(self, state):
        self.state, self.process = state, None
        for name, body in STAND_INS.items():
            (state / name).write_text(RECORD + body)
            (state / name).chmod(0o755)
        (state / "calls").touch()

    def start(self, command, cwd=ROOT, **variables):
        environment = {
            "PATH": f"{self.state}:{os.defpath}",
            "STATE": str(self.state),
            "REAL_SLEEP": shutil.which("sleep"),
            "NODES": "a b c",
            "SLURM_JOB_ID": "7",
            "SLURM_JOB_NODELIST": "[a-c]",
            "SLURMD_NODENAME": "b",
        }
        with (self.state / "output").open("w") as output:
            self.process = subprocess.Popen(
                command, cwd=cwd, env=environment | variables, stdout=output, stderr=output, start_new_session=True
            )
        return self.process

    def slurm(self, *arguments, **variables):
        return self.start([shutil.which("bash"), SLURM, *arguments], **variables)

    def text(self, name):
        return (self.state / name).read_text()

    def calls(self, *beginning):
        calls = [line.split("\t") for line in self.text("calls").splitlines()]
        return [call for call in calls if tuple(call[: len(beginning)]) == beginning]

    def steps_ended(self):
        for pid in self.text("steps").split():
            with suppress(psutil.NoSuchProcess):
                if psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE:
                    return False
        return True


def soon(condition):
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


@pytest.fixture
def machine(tmp_path):
    machine = Machine(tmp_path)
    yield machine
    if machine.process:
        with suppress(ProcessLookupError):
            os.killpg(machine.process.pid, signal.SIGKILL)
        machine.process.wait()


def test_slurm_starts_ray_on_each_node_and_then_submits_the_example(machine, monkeypatch):
    assert machine.slurm(JOB_EXIT="0", RAY_ADDRESS="left-over", RLOOM_RAY_PORT="7000").wait(30) == 0
    head, *workers = machine.calls("srun")
    assert {"--nodelist=b", "--head", "--port=7000", "--block"} <= set(head)
    assert sorted(word for call in workers for word in call if "nodelist" in word) == ["--nodelist=a", "--nodelist=c"]
    assert all({"--address=b:7000", "--block"} <= set(call) for call in workers)
    assert machine.text("submitted").split() == ["http://127.0.0.1:8265", "joined-a", "joined-b", "joined-c"]
    assert {machine.text(f"joined-{node}") for node in "abc"} == {"token made-up-token\n"}
    assert "made-up-token" not in machine.text("calls") + machine.text("output")
    assert soon(machine.steps_ended)

    monkeypatch.chdir(ROOT)
    [submit] = machine.calls("ray", "job", "submit")
    assert "--runtime-env=configs/runtime-env.yaml" in submit
    assert config_of(submit[submit.index("--") + 1 :]).output_dir == "/shared/runs/tldr-7"


def test_slurm_runs_a_given_command_on_one_node_and_reports_its_failure(machine):
    assert machine.slurm("rloom", "sft", "--run_name", "two words", NODES="b", JOB_EXIT="1").wait(30) == 1
    assert len(machine.calls("srun")) == 1
    assert machine.calls("ray", "job", "submit")[0][-5:] == ["--", "rloom", "sft", "--run_name", "two words"]


def test_slurm_lets_ray_pin_as_much_memory_as_the_node_allows(machine):
    script = machine.start(["bash", "-c", f"ulimit -S -l 0; exec bash {SLURM}"], NODES="b", JOB_EXIT="0")
    assert script.wait(30) == 0
    soft, hard = machine.text("memlock").split()
    assert soft == hard


@pytest.mark.parametrize("warning", [signal.SIGUSR1, signal.SIGTERM])
def test_slurm_stops_the_job_before_ray(machine, warning):
    script = machine.slurm()
    assert soon((machine.state / "submitted").exists)
    script.send_signal(warning)
    assert script.wait(30) == 143
    assert "--submission-id=slurm-7" in machine.calls("ray", "job", "submit")[0]
    assert machine.calls("ray", "job", "stop") == [["ray", "job", "stop", "slurm-7"]]
    assert (machine.state / "stopped-with-ray-up").exists()
    assert soon(machine.steps_ended)


@pytest.mark.parametrize(
    ("trouble", "message"),
    [
        ({"BROKEN": "b"}, "Ray did not start on b"),
        ({"BROKEN": "c"}, "Ray did not start on c"),
        ({"UNREACHABLE": "b", "RLOOM_START_TIMEOUT": "0"}, "0 of 1 nodes joined"),
        ({"cwd": ROOT / "docs"}, "Run sbatch in rloom's checkout"),
    ],
)
def test_slurm_submits_nothing_to_an_incomplete_cluster(machine, trouble, message):
    assert machine.slurm(**trouble).wait(30) == 2
    assert message in machine.text("output")
    assert not machine.calls("ray", "job")


def test_a_worker_pod_waits_for_its_actors_even_if_the_head_does_not_answer(machine):
    (machine.state / "ray").write_text(RECORD + "exit 1")
    hook = PODS[1]["containers"][0]["lifecycle"]["preStop"]["exec"]["command"]
    assert machine.start(hook, FQ_RAY_IP="head").wait(30) == 0
    assert machine.calls("ray") == [["ray", "job", "stop", "--no-wait", "--address=http://head:8265", RAYJOB["jobId"]]]
    polls = machine.calls("pgrep")
    assert len(polls) == 3

    # Ray names an actor's process after its class, and during a call after that call's name from `cluster.group`.
    sources = "\n".join(path.read_text(encoding="utf-8") for path in ROOT.glob("actors/**/*.py"))
    actors = re.findall(r"^class (\w+)\(\w*Worker\)", sources, re.MULTILINE)
    assert actors
    actors += ["policy.update", "eval_reward_funcs.score"]
    assert [name for name in actors if not re.search(polls[0][-1], f"ray::{name}")] == []
    assert not any(re.search(polls[0][-1], title) for title in ("ray::IDLE", "ray::DashboardAgent", " ".join(hook)))
