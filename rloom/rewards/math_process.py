"""The process in which math-verify compares two expressions, and the handle on it.

math-verify's own time-outs are alarms on the wall clock. They fail outside the main thread, cannot interrupt a long
multiplication, and would make a reward depend on the machine's load. Here the kernel ends the process once a
comparison has used its CPU time. The process runs this file as a script, so the file imports nothing of rloom's.
"""

import json
import logging
import os
import re
import signal
import subprocess
import sys
import threading
from dataclasses import replace

CPU_SECONDS = 5.0


class MathProcess:
    """A process that compares LaTeX expressions. It starts when it is first needed, and ends with its parent."""

    def __init__(self, cpu_seconds: float = CPU_SECONDS) -> None:
        self._cpu_seconds, self._lock = cpu_seconds, threading.Lock()
        self._process: subprocess.Popen[str] | None = None

    def equal(self, gold: str, answer: str) -> bool | None:
        """Whether the answer is the gold. None if the comparison ran out of time.

        Raises a `ChildProcessError` if the process ends for another reason, which says nothing about the answer.
        """
        with self._lock:
            if self._process is not None and self._process.poll() is not None:
                self.close()
            process = self._process = self._process or self._start()
            assert process.stdin and process.stdout
            try:
                print(json.dumps([gold, answer, self._cpu_seconds]), file=process.stdin, flush=True)
                if line := process.stdout.readline():
                    return bool(json.loads(line))
                status = process.wait()
            except BaseException:  # or the next comparison would get this one's result
                self.close()
                raise
            self.close()
        if status != -signal.SIGPROF:
            raise ChildProcessError(f"math-verify's process ended with status {status}, on the answer {answer[:200]}")
        return None

    def close(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            process.kill()
            process.communicate()

    def _start(self) -> "subprocess.Popen[str]":
        return subprocess.Popen(
            [sys.executable, "-P", __file__],  # without `-P`, the `math.py` beside it would be on the search path
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"PYTHONHASHSEED": "0"},  # SymPy's work follows the order of sets
            start_new_session=True,  # a Ctrl-C lets the job finish its step
        )


def _serve() -> None:
    """Answer each line of the standard input, which holds a gold, an answer and a time limit."""
    results, sys.stdout = sys.stdout, sys.stderr
    from math_verify import LatexExtractionConfig, parse, verify
    from sympy.core.random import seed

    logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its own time-outs are off
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    usual = LatexExtractionConfig()
    # The usual reading drops units, and takes the letters of `3ab` and `4t` for such.
    algebraic = replace(usual, normalization_config=replace(usual.normalization_config, units=False))
    for line in sys.stdin:
        *texts, seconds = json.loads(line)
        has_variables = re.search(r"(?<![\\a-zA-Z])[a-zA-Z]", texts[0])
        reading = [algebraic if has_variables else usual]
        seed(0)
        signal.setitimer(signal.ITIMER_PROF, seconds)
        gold, answer = (
            parse(rf"\boxed{{{text}}}", reading, extraction_mode="first_match", parsing_timeout=None) for text in texts
        )
        result = bool(verify(gold, answer, allow_set_relation_comp=True, timeout_seconds=None))
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(result), file=results, flush=True)


if __name__ == "__main__":
    _serve()
