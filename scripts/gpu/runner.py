"""Run checks side by side, each with a time limit, and record every outcome as soon as it is known."""

import json
import os
import re
import shlex
import signal
import subprocess
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from places import MAX_RESULT_BYTES

PASSED, FAILED, SKIPPED, NOT_RUN, RUNNING = "passed", "failed", "skipped", "not run", "running"
LOG_CHARACTERS, REASON_CHARACTERS = 60_000, 3_000  # of a check's output, in log.txt and in results.json
Outcome = dict[str, Any]


class Failed(Exception):
    """The check has found a fault."""


class Skipped(Exception):
    """The check does not apply to this machine."""


@dataclass
class Attempt:
    """What a check runs its commands with. Its `figures` are recorded however it ends."""

    deadline: float
    stop: threading.Event
    figures: dict[str, Any] = field(default_factory=dict)
    log: str = ""
    note: str = ""  # what must be known about a pass

    def command(self, *words: object, env: Mapping[str, str] | None = None) -> str:
        """What a command prints on stdout. One that fails, or is still running at the deadline, fails the check."""
        arguments, began = list(map(str, words)), time.monotonic()
        environment = {**os.environ, "PYTHONFAULTHANDLER": "1", "PYTHONUNBUFFERED": "1", **(env or {})}
        with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
            process = subprocess.Popen(
                arguments, stdin=subprocess.DEVNULL, stdout=out, stderr=err, env=environment, process_group=0
            )
            problem = self._wait(process)
            out.seek(0), err.seek(0)
            printed, said = (file.read().decode(errors="replace") for file in (out, err))
        self.log += f"$ {shlex.join(arguments)}\n{said}{printed}[{time.monotonic() - began:.1f} s]\n"
        if problem:
            raise Failed(problem)
        return printed

    def _wait(self, process: subprocess.Popen[bytes]) -> str:
        """Wait for `process`, end all that it started, and say what went wrong."""
        while process.poll() is None and time.monotonic() < self.deadline and not self.stop.is_set():
            time.sleep(0.05)
        if (status := process.poll()) is None:
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, signal.SIGABRT)  # on which Python prints where each thread is
                process.wait(2)
        with suppress(ProcessLookupError, PermissionError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGKILL)
            process.wait(5)  # one that is stuck in the driver may never end
        if status is None:
            return "it was interrupted" if self.stop.is_set() else "it ran out of time"
        return f"a command exited with {status}" if status else ""


@dataclass(frozen=True)
class Check:
    """`run` passes by returning. It starts once its `needs`, which are listed before it, have passed."""

    name: str
    run: Callable[[Attempt], None]
    needs: Sequence[str] = ()
    seconds: float = 240
    alone: bool = False  # for timings


class Results:
    """results.json and log.txt in `folder`. They keep what earlier calls found about other checks."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.path, self.log = folder / "results.json", folder / "log.txt"
        self.stored = json.loads(self.path.read_text()) if self.path.exists() else {"parts": {}, "checks": {}}
        if not isinstance(self.stored, dict) or set(self.stored) != {"parts", "checks"}:
            raise ValueError("it holds something else")

    def record(self, section: str, entries: Mapping[str, Outcome]) -> None:
        self.stored[section] |= entries
        (beside := self.path.with_suffix(".tmp")).write_text(json.dumps(self.stored, indent=1) + "\n")
        beside.replace(self.path)

    def add_to_log(self, name: str, text: str) -> None:
        entry = f"===== {name}\n{text[-LOG_CHARACTERS:]}\n".encode()
        with open(self.log, "ab") as file:
            file.write(entry[: max(0, MAX_RESULT_BYTES - file.tell())])


def attempted(check: Check, attempt: Attempt) -> Outcome:
    began = time.monotonic()
    try:
        check.run(attempt)
        outcome: Outcome = {"status": PASSED, "reason": attempt.note}
    except Skipped as reason:
        outcome = {"status": SKIPPED, "reason": str(reason)}
    except Exception as error:
        attempt.log += "" if isinstance(error, Failed) else traceback.format_exc()
        reason = str(error) if isinstance(error, Failed) else repr(error)
        outcome = {"status": FAILED, "reason": reason, "output": attempt.log[-REASON_CHARACTERS:]}
    if warnings := re.findall(r"^warning: (.*)", attempt.log, re.MULTILINE):
        outcome["warnings"] = list(dict.fromkeys(warnings))[:10]
    figures = json.loads(json.dumps(attempt.figures), parse_constant=str)  # JSON has no NaN
    return outcome | {"seconds": round(time.monotonic() - began, 1), "figures": figures}


class Runner:
    """Runs up to `jobs` checks at a time, and none of them twice. Set `stop` to end early."""

    def __init__(self, results: Results, jobs: int) -> None:
        self.results, self.jobs, self.stop = results, jobs, threading.Event()
        self.statuses: dict[str, str] = {}  # of the checks that have ended

    @property
    def succeeded(self) -> bool:
        return set(self.statuses.values()) <= {PASSED, SKIPPED}

    def announce(self, checks: Sequence[Check]) -> None:
        """List `checks` in the results, so that those that a kill prevents are seen to be missing."""
        self.results.record("checks", {each.name: {"status": NOT_RUN, "reason": "not reached"} for each in checks})

    def run(self, checks: Sequence[Check], seconds: float) -> None:
        """Run `checks`, the earlier ones first, and end within `seconds`."""
        deadline, waiting = time.monotonic() + seconds, [each for each in checks if each.name not in self.statuses]
        running: dict[Future[Outcome], tuple[Check, Attempt]] = {}
        with ThreadPoolExecutor(self.jobs) as pool:
            while waiting or running:
                for check in list(waiting):
                    if outcome := self._ruled_out(check, deadline):
                        self._end(check, outcome)
                    elif self._can_start(check, [each for each, _ in running.values()]):
                        self.results.record("checks", {check.name: {"status": RUNNING}})
                        attempt = Attempt(min(deadline, time.monotonic() + check.seconds), self.stop)
                        running[pool.submit(attempted, check, attempt)] = check, attempt
                    else:
                        continue
                    waiting.remove(check)
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    check, attempt = running.pop(future)
                    self.results.add_to_log(check.name, attempt.log)
                    self._end(check, future.result())

    def _ruled_out(self, check: Check, deadline: float) -> Outcome | None:
        for name in check.needs:
            if (status := self.statuses.get(name, PASSED)) != PASSED:
                return {"status": SKIPPED if status == SKIPPED else NOT_RUN, "reason": f"it needs {name} ({status})"}
        if self.stop.is_set():
            return {"status": NOT_RUN, "reason": "the run was interrupted"}
        return {"status": NOT_RUN, "reason": "its part ran out of time"} if time.monotonic() >= deadline else None

    def _can_start(self, check: Check, running: Sequence[Check]) -> bool:
        has_room = len(running) < self.jobs and not any(each.alone or check.alone for each in running)
        return has_room and all(name in self.statuses for name in check.needs)

    def _end(self, check: Check, outcome: Outcome) -> None:
        self.statuses[check.name] = outcome["status"]
        self.results.record("checks", {check.name: outcome})
        seconds = f"{outcome['seconds']:.0f} s" if "seconds" in outcome else ""
        print(f"{outcome['status']:<8}{seconds:>6}  {check.name}  {outcome.get('reason', '')}".rstrip(), flush=True)
