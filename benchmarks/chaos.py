"""Kills workers and coordinators of real runs at random moments, and checks that each run ends as an unbroken one does.

The models are the tests' tiny ones. The seed decides the delays and the victims, and the machine what those meet.
"""

import argparse
import itertools
import json
import random
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import yaml

from tests import demonstrations, oracles, preferences, tiny
from tests.jobs.interruptions import ADAM, assert_unharmed

_SHARDED = {"workers": 2, "zero_stage": 3}
_DURING_A_RECOVERY, _OF_THE_COORDINATOR = 0.15, 0.08  # shares of the kills
_LONGEST_WAIT = 300


@dataclass
class Kill:
    victim: str
    at: float
    next_step: float | None = None  # when a step was first finished after a recovery from it


class Job:
    """One command, and what it has printed."""

    def __init__(self, arguments: list[str], kills: list[Kill]) -> None:
        self.process = psutil.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        self.lines: list[str] = []
        self.has_stepped = threading.Event()
        threading.Thread(target=self._read, args=(kills,), daemon=True).start()

    def _read(self, kills: list[Kill]) -> None:
        mended = list(kills)  # steps that end before a death is noticed do not count
        for line in self.process.stdout:
            self.lines.append(line)
            if line.startswith("Recovered"):
                mended = list(kills)
            elif line.startswith("step "):
                for kill in mended:
                    kill.next_step = kill.next_step or time.monotonic()
                if len(mended) == len(kills):
                    self.has_stepped.set()

    def wait_for_a_step(self) -> None:
        deadline = time.monotonic() + _LONGEST_WAIT
        while self.process.poll() is None and not self.has_stepped.wait(0.05):
            if time.monotonic() > deadline:
                self.process.kill()


def workloads(folder: Path) -> dict[str, dict[str, Any]]:
    policy = tiny.save(folder / "policy", tiny.causal(), tiny.word_tokenizer())
    reward = tiny.save(folder / "reward", tiny.classifier(), tiny.encoder_tokenizer())
    rloo = {"model_name_or_path": policy, "reward_model_name_or_path": reward, "max_completion_length": 8}
    rloo |= {"dataset_name": tiny.write_jsonl(folder / "prompts.jsonl", tiny.prompt_rows(30)), "max_steps": 60}
    rloo |= {"prompts_per_step": 4, "num_generations": 3, "max_staleness": 1, "rollout": {"workers": 1}}
    rows = {"batch_size": 2, "max_steps": 150}
    texts = tiny.write_jsonl(folder / "texts.jsonl", demonstrations.TEXTS)
    pairs = tiny.write_jsonl(folder / "pairs.jsonl", preferences.PAIRS)
    return {
        "rloo": rloo | {"policy": _SHARDED},
        "sft": rows | {"model_name_or_path": policy, "dataset_name": texts, "policy": _SHARDED},
        "reward": rows | {"model_name_or_path": reward, "dataset_name": pairs, "reward": {"workers": 1}},
    }


def run(command: str, config: Path, folder: Path, quota: int, dice: random.Random) -> list[Kill]:
    """To its end, with at most `quota` kills."""
    arguments = [sys.executable, "-u", "-m", f"jobs.{command}", "--config", str(config), "--output_dir", str(folder)]
    kills: list[Kill] = []
    job = Job(arguments, kills)
    job.wait_for_a_step()
    while len(kills) < quota and job.process.poll() is None:
        time.sleep(dice.uniform(0, 1 if job.has_stepped.is_set() else 10))
        if (folder / "summary.json").exists():
            break
        workers = [own for own in json.loads((folder / "workers.json").read_text()) if psutil.pid_exists(own["pid"])]
        if dice.random() < _OF_THE_COORDINATOR or not workers:
            kills.append(Kill("coordinator", time.monotonic()))
            job.process.kill()
            job.process.wait()
            job = Job(arguments, kills)
            job.wait_for_a_step()
            continue
        victim = dice.choice(workers)
        with suppress(psutil.NoSuchProcess):
            psutil.Process(victim["pid"]).kill()
            kills.append(Kill(victim["role"], time.monotonic()))
            job.has_stepped.clear()
        if dice.random() >= _DURING_A_RECOVERY:
            job.wait_for_a_step()
    if job.process.wait(_LONGEST_WAIT):
        sys.exit(f"A run of `{command}` was lost:\n{''.join(job.lines[-40:])}")
    return kills


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    dice, kills = random.Random(flags.seed), list[Kill]()
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        settings = workloads(root)
        for number, command in enumerate(itertools.cycle(("rloo", "sft", "reward", "rloo"))):
            if len(kills) >= flags.kills:
                break
            config, unbroken = root / f"{command}.yaml", root / f"{command}-unbroken"
            config.write_text(yaml.safe_dump(ADAM | settings[command] | {"save_steps": 3}))
            if not unbroken.exists():
                run(command, config, unbroken, 0, dice)
            quota = min(flags.kills - len(kills), 18 if command == "rloo" else 7)
            kills += (own := run(command, config, root / str(number), quota, dice))
            start = oracles.saved(Path(settings[command]["model_name_or_path"]))
            assert_unharmed(root / str(number), unbroken, start)
            print(f"{command}: {len(own)} kills, and the run agrees with an unbroken one", flush=True)
    seconds = {kill.victim: list[float]() for kill in kills}
    for kill in kills:
        seconds[kill.victim] += [kill.next_step - kill.at] if kill.next_step else []  # none follows the last
    counts = Counter(kill.victim for kill in kills) + Counter(all=len(kills))
    for victim, own in (seconds | {"all": [*itertools.chain(*seconds.values())]}).items():
        times = f"median {statistics.median(own):.1f} s, longest {max(own):.1f} s" if own else "no step followed"
        print(f"{victim:12} {counts[victim]:3} kills; to the next finished step: {times}")


if __name__ == "__main__":
    main()
