"""The training benchmark beside WhisperSpeech, and a profile. Each has the machine to itself."""

import gzip
import json
import math
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from places import MAX_RESULT_BYTES, ROOT
from runner import Attempt, Check, Failed
from setup_checks import PROGRAM
from task_checks import expect_graphs

BENCHMARK = {
    "cuda": "--tasks s2a --sizes small --precision bf16-mixed --parts short long",
    "cpu": "--tasks s2a --sizes micro --turns 1 --parts short",
}
# On a GPU a batch is all the clips, so that the traced steps have the shape of the one that warms up.
PROFILED = {
    "cuda": ["--task", "s2a small", "--precision", "bf16-mixed", "--batch-size", 64, "--max-steps", 30],
    "cpu": ["--task", "s2a micro", "--precision", "32-true", "--batch-size", 4, "--max-steps", 4],
}


def benchmark(attempt: Attempt, device: str, compiled: bool) -> None:
    """The tables that it printed are kept even if it runs out of time."""
    figures = Path(f"benchmark{'-compiled' * compiled}.json")
    flags = [*BENCHMARK[device].split(), *["--compiled"] * compiled, "--json", figures.resolve()]
    try:
        attempt.command(sys.executable, ROOT / "scripts/benchmarks/bench_train.py", *flags)
    finally:
        attempt.figures["printed"] = attempt.log.splitlines()[-60:]
        attempt.figures["measured"] = json.loads(figures.read_text()) if figures.exists() else None


def trace_summary(events: list[dict[str, Any]], device: str) -> dict[str, Any]:
    """The longest kernels, or on a CPU the longest operators, and the share of the time in which any was running."""
    work = [each for each in events if each.get("cat") == ("kernel" if device == "cuda" else "cpu_op")]
    if not work:
        raise Failed(f"the trace has no work on {device}")
    microseconds, busy, end = Counter[str](), 0.0, -math.inf
    for each in sorted(work, key=lambda each: each["ts"]):
        microseconds[each["name"][:120]] += round(each["dur"])
        busy += max(0.0, each["ts"] + each["dur"] - max(end, each["ts"]))
        end = max(end, each["ts"] + each["dur"])
    calls = Counter(each["name"] for each in events if each.get("cat") in ("cuda_runtime", "cuda_driver"))
    totals = {"launches": len(work), "busy_share": busy / (end - min(each["ts"] for each in work))}
    return totals | {"microseconds": dict(microseconds.most_common(20)), "cuda_calls": dict(calls.most_common(20))}


def profile(attempt: Attempt, device: str, target: Path) -> None:
    flags = f"--input-dir tokens --accelerator {device} --devices 1 --profile --wandb offline --log-every-n-steps 10"
    attempt.command(*PROGRAM, *PROFILED[device], *flags.split(), "--checkpoint-dir", "runs", "--run-name", "profile")
    rows = list(map(json.loads, Path("runs/profile/metrics.jsonl").read_text().splitlines()))
    attempt.figures["last_steps"] = {
        key: value for row in rows for key, value in row.items() if key.startswith("perf/")
    }
    trace = Path("runs/profile/trace.json").read_bytes()
    if fits := len(packed := gzip.compress(trace)) <= MAX_RESULT_BYTES:
        target.write_bytes(packed)
    attempt.figures |= trace_summary(json.loads(trace, strict=False)["traceEvents"], device)
    if not fits:
        raise Failed(f"the trace takes {len(packed):,} bytes, so only its summary is kept")
    if "W&B failed" in attempt.log:
        raise Failed("W&B does not log here, so the benchmark's runs lack its cost")
    expect_graphs(attempt)


def eager(device: str, results: Path) -> list[Check]:
    trace = results / "trace.json.gz"
    return [
        Check("profile", lambda attempt: profile(attempt, device, trace), ["data/tokens"], 180, alone=True),
        Check("benchmark", lambda attempt: benchmark(attempt, device, False), ["machine", "install"], math.inf, True),
    ]


def compiled(device: str) -> list[Check]:
    needs = ["machine", "install"]
    return [Check("benchmark-compiled", lambda attempt: benchmark(attempt, device, True), needs, math.inf, True)]
