"""Run the tests that are marked `gpu`, and record each one's outcome."""

import sys
from pathlib import Path
from xml.etree import ElementTree

from places import ROOT
from runner import FAILED, PASSED, SKIPPED, Attempt, Check, Skipped

REPORT = Path("tests.xml")


def outcome(case: ElementTree.Element) -> str:
    for tag, status in (("failure", FAILED), ("error", FAILED), ("skipped", SKIPPED)):
        if (found := case.find(tag)) is not None:
            return f"{status}: {found.get('message', '')[:500]}"
    return PASSED


def gpu_tests(attempt: Attempt, processes: int) -> None:
    """Only the files that have such tests are collected, since others import what is not packed."""
    files = [path for path in sorted(ROOT.glob("tests/test_*.py")) if "mark.gpu" in path.read_text()]
    options = f"-m gpu -q -n {processes} --timeout 300 -p no:cacheprovider --basetemp tests --junitxml {REPORT}"
    try:
        attempt.command(sys.executable, "-m", "pytest", *options.split(), *files)
    finally:
        for case in ElementTree.parse(REPORT).iter("testcase") if REPORT.exists() else ():
            attempt.figures[f"{case.get('classname')}::{case.get('name')}"] = outcome(case)
    skipped = sum(each.startswith(SKIPPED) for each in attempt.figures.values())
    if skipped == len(attempt.figures):
        raise Skipped(f"all {skipped} tests were skipped")
    attempt.note = f"{len(attempt.figures) - skipped} tests passed and {skipped} were skipped"


def checks(jobs: int) -> list[Check]:
    processes = min(4, jobs) if jobs > 1 else 0
    return [Check("gpu-tests", lambda attempt: gpu_tests(attempt, processes), ["machine", "install"], 480)]
