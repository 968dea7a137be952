"""Training and generation beside whisperspeech 0.8.9, on the same clips, sizes, batches, precision and threads.

    python scripts/benchmarks/bench_train.py [--tasks s2a t2s ctc] [--sizes micro tiny] [--parts short long ...]

It takes a GPU if there is one; on a CPU it needs 11 GB of memory. The clips are random tokens, of 5.5-6.5 s or of 30 s.
Contenders take turns, each in a process of its own, and a figure is the median over turns, with the range. MFU counts
the matrix products that the real tokens need, the same for every contender, against this run's quickest large product.
WhisperSpeech has no `ctc`, so that runs beside a plain PyTorch loop: see bench_ctc.py.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

import bench_contenders
import bench_ctc
import numpy as np
import torch
import webdataset as wds
from bench_contenders import CODES, DEVICE, KERNELS, Case
from measuring import PROGRAM, output, spread

from whisper_train.nn.devices import peak_flops
from whisper_train.support import console

OURS = "whisper_train"
SECONDS = {"short": (5.5, 6.5), "long": (29.92, 29.96), "mixed": (1, 29.96)}  # the peer has 750 places, and one starts
AVX2 = {"ATEN_CPU_CAPABILITY": "avx2", "MKL_ENABLE_INSTRUCTIONS": "AVX2", "ONEDNN_MAX_CPU_ISA": "AVX2"}
SCALE = 8 if DEVICE.type == "cuda" else 1  # of the batches and the steps


def write_clips(folder: Path, shortest: float, longest: float) -> str:
    rng = np.random.default_rng(0)
    folder.mkdir()
    for split, count in (("train", 320 * SCALE), ("validation", 1)):
        with wds.TarWriter(str(folder / f"{split}-0.tar")) as writer:
            for number in range(count):
                tokens = round(25 * rng.uniform(shortest, longest))
                columns = {
                    "atoks.npy": rng.integers(1024, size=(4, 3 * tokens), dtype="i2"),
                    "stoks.npy": rng.integers(CODES, size=tokens, dtype="i2"),
                    "spk_emb.npy": rng.random(192, "f"),
                    "txt": "".join(rng.choice(list("etaoinshr"), round(0.6 * tokens))),  # 15 characters a second
                }
                writer.write({"__key__": f"{split}{number}", **columns})
    return str(folder)


def measured(what: str, contender: str, case: Case) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        words = [sys.executable, bench_contenders.__file__, what, contender, json.dumps(asdict(case))]
        env = os.environ | {"WANDB_ERROR_REPORTING": "false"}
        env |= {"WHISPER_TRAIN_CPU_KERNELS": KERNELS[contender]} if contender in KERNELS else {}
        return json.loads(output(*words, cwd=folder, env=env))


def training(case: Case, contenders: dict[str, int], turns: int) -> dict:
    """`contenders` has the steps of each, ours first: a padded step is so slow and even that few will do."""
    model, rows, peak = case.our_model(), {name: [] for name in contenders}, 0.0
    for turn in range(turns):
        for name, steps in list(contenders.items())[:: -1 if turn % 2 else 1]:
            peak_flops.cache_clear()
            peak = max(peak, peak_flops(DEVICE, torch.bfloat16 if "bf16" in case.precision else torch.float32, 1))
            result = measured("train", name, own := replace(case, steps=steps * SCALE))
            timed, seconds = own.planned()[1:], result["seconds"]
            flops = 3 * sum(model.flops(*step.batches[0].arguments) for step in timed)
            rows[name].append((sum(step.seconds for step in timed) / seconds, flops / seconds, result["peaks"][-1]))
    print(f"  {'':<16}{'speech s/s':>24}{'ours over it':>22}{'MFU':>18}{'GB':>7}   of {peak / 1e9:.0f} GFLOPS")
    figures = {}
    for name, own in rows.items():
        rates, flops, peaks = zip(*own, strict=True)
        ratios = [ours[0] / rate for ours, rate in zip(next(iter(rows.values())), rates, strict=True)]
        mfu = spread([each / peak for each in flops], ".0%")
        print(f"  {name:<16}{spread(rates, '.1f'):>24}{spread(ratios):>22}{mfu:>18}{max(peaks) / 1e9:>7.2f}")
        figures[name] = {
            "speech_seconds_per_second": rates,
            "ours_over_it": ratios,
            "flops": flops,
            "peak_bytes": peaks,
        }
    return {"peak_flops": peak, "contenders": figures}


def generation(case: Case, turns: int) -> None:
    pairs = [[measured("generate", name, case)["rate"] for name in (OURS, "peer")] for _ in range(turns)]
    ours, theirs = (statistics.median(each) for each in zip(*pairs, strict=True))
    print(f"  {ours:.0f} frames/s, the peer {theirs:.0f}: {spread([own / other for own, other in pairs])}")


def memory(case: Case) -> None:
    peaks = measured("train", OURS, case)["peaks"]
    print("  peak GB after step", ", ".join(f"{step}: {peaks[step - 1] / 1e9:.3f}" for step in (320, 600, 1100, 2000)))


def start() -> None:
    for flag in ("--help", "--bach-size"):
        seconds = []
        for _ in range(5):
            began = time.perf_counter()
            subprocess.run([*PROGRAM, flag], capture_output=True)
            seconds.append(time.perf_counter() - began)
        print(f"{flag}: {spread(seconds)} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parts = ["short", "long", "kernels", "profile", "generation", "memory", "start"]
    parser.add_argument("--tasks", nargs="+", default=["s2a", "t2s", "ctc"], choices=["s2a", "t2s", "ctc"])
    parser.add_argument("--sizes", nargs="+", default=["micro", "tiny"])
    parser.add_argument("--parts", nargs="+", default=parts, choices=parts)
    parser.add_argument("--precision", default="32-true", choices=["32-true", "bf16-mixed"])
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--memory-size", default="micro --depth 2 --heads 1", help="the model that takes 2,000 steps")
    parser.add_argument("--compiled", action="store_true", help="compile both sides, for s2a and t2s")
    parser.add_argument("--avx2", action="store_true", help="hide the wider instructions from both sides")
    parser.add_argument("--json", type=Path, help="also write the figures of training to this file, as they come")
    arguments, figures = parser.parse_args(), {}
    if arguments.avx2 and not AVX2.items() <= os.environ.items():  # the libraries read these as they are loaded
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | AVX2)

    def compare(title: str, comparison: Callable[..., dict], *given: object) -> None:
        print(title)
        figures[title] = comparison(*given, arguments.turns)
        if arguments.json:
            arguments.json.write_text(json.dumps(figures, indent=1))

    sys.stdout.reconfigure(line_buffering=True)
    console.set_silent(True)
    torch.set_float32_matmul_precision("high" if DEVICE.type == "cuda" else "highest")
    print(f"{DEVICE}, {torch.get_num_threads()} threads, {arguments.precision}")
    with tempfile.TemporaryDirectory() as folder:
        data = {name: write_clips(Path(folder, name), *limits) for name, limits in SECONDS.items()}
        tokens, on_gpu = [task for task in arguments.tasks if task != "ctc"], DEVICE.type == "cuda"
        for task, size in ((task, size) for task in tokens for size in arguments.sizes):
            case = Case(task, size, data["short"], 8 * SCALE, 1, arguments.precision, arguments.compiled)
            long = replace(case, data=data["long"], batch=4 * SCALE)
            steps = (2 if size == "micro" else 1) * (3 if task == "t2s" else 1)
            # A compiled contender spends minutes compiling, so only the two that matter most are run.
            others = [] if case.compiled else ["ours, not packed" if on_gpu else "bare loop", "peer, unpadded"]
            if "short" in arguments.parts:
                contenders = dict.fromkeys([OURS, *others], 1 + 4 * steps) | {"peer": 1 + (steps + 1) // 2}
                compare(f"{task} {size}, 6 s clips, batches of {case.batch}", training, case, contenders)
            if "long" in arguments.parts:
                contenders = dict.fromkeys([OURS, "peer"], 2 + steps)
                compare(f"{task} {size}, 30 s clips, batches of {long.batch}", training, long, contenders)
            if "kernels" in arguments.parts and not on_gpu:
                for name, own, count in (("6 s", case, 1 + 4 * steps), ("30 s", long, 1 + steps)):
                    compare(f"{task} {size}, kernels on {name} clips", training, own, dict.fromkeys(KERNELS, count))
            if "profile" in arguments.parts and DEVICE.type == "cpu":
                for name, own in (("6 s", case), ("30 s", long)):
                    shares = measured("profile", OURS, replace(own, steps=1 + steps)).items()
                    print(f"{task} {size}, time on {name} clips:", *(f"{kind} {share:.0%}" for kind, share in shares))
            if "generation" in arguments.parts:
                print(f"{task} {size}, generating 6 s, batch 1, fp32")
                generation(case, arguments.turns)
        if "ctc" in arguments.tasks and "short" in arguments.parts:
            clips = bench_ctc.write_clips(Path(folder, "audio"), 96 * SCALE)
            for size in arguments.sizes:
                case = bench_ctc.Case(size, clips, 16 * SCALE, 13, arguments.precision)
                compare(f"ctc {size}, clips of about 6 s, batches of {case.batch}", bench_ctc.compare, case)
        for task in tokens if "memory" in arguments.parts else ():
            print(f"{task} {arguments.memory_size}, 320 clips of 1-30 s, batches of {SCALE}")
            memory(Case(task, arguments.memory_size, data["mixed"], SCALE, 2000, arguments.precision))
    if "start" in arguments.parts:
        start()


if __name__ == "__main__":
    main()
