"""The GPU check goes on after a fault, and its results never claim more than was seen."""

import json
import sys
import time
from pathlib import Path

import psutil
import pytest
from helpers import ROOT, wait_until


@pytest.fixture
def runner(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts/gpu")
    import runner

    return runner


def python(code):
    return lambda attempt: attempt.command(sys.executable, "-S", "-c", code)


def recorded():
    return json.loads(Path("out/results.json").read_text())["checks"]


def statuses():
    return {name: outcome["status"] for name, outcome in recorded().items()}


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_check_that_fails_or_hangs_is_recorded_and_stops_no_other(runner):
    def skip(attempt):
        raise runner.Skipped("there is no GPU")

    deaf = "import os, signal, time; signal.signal(signal.SIGABRT, signal.SIG_IGN)"
    hang = f"{deaf}\nif child := os.fork(): print(child); signal.signal(signal.SIGABRT, signal.SIG_DFL)\ntime.sleep(99)"
    checks = [
        runner.Check("hangs", python(hang), seconds=2),
        runner.Check("exits", python("raise SystemExit('no kernel')")),
        runner.Check("raises", lambda attempt: {}["loss"]),
        runner.Check("after a failure", python(""), ["exits"]),
        runner.Check("skips", skip),
        runner.Check("after a skip", python(""), ["skips"]),
        runner.Check("passes", lambda attempt: attempt.figures.update(statuses()), alone=True),
    ]
    own = runner.Runner(runner.Results(Path("out")), jobs=2)
    own.announce([*checks, runner.Check("in a later part", python(""))])
    own.run(checks, seconds=60)

    expected = dict.fromkeys(["hangs", "exits", "raises"], "failed") | dict.fromkeys(
        ["skips", "after a skip"], "skipped"
    )
    expected |= dict.fromkeys(["after a failure", "in a later part"], "not run")
    assert statuses() == expected | {"passes": "passed"} and not own.succeeded
    found = recorded()
    assert found["passes"]["figures"] == expected | {"passes": "running"}  # what a kill would have left
    assert "no kernel" in found["exits"]["output"] and found["hangs"]["reason"] == "it ran out of time"
    wait_until(lambda: is_gone(int(found["hangs"]["output"].splitlines()[-2])), seconds=5)


def test_a_part_ends_on_time_and_what_it_left_out_is_no_success(runner):
    own, began = runner.Runner(runner.Results(Path("out")), jobs=1), time.monotonic()
    own.run([runner.Check("slow", lambda _: time.sleep(0.3)), runner.Check("late", python(""))], seconds=0.2)
    assert statuses() == {"slow": "passed", "late": "not run"} and not own.succeeded and time.monotonic() < began + 5
