"""Measure `prepare` on a large corpus, and on Ray.

    python scripts/benchmarks/bench_big_corpus.py planning [--layouts table nemo folder kaldi]
    python scripts/benchmarks/bench_big_corpus.py ray CORPUS [flags of prepare]

planning  the peak memory of `--plan-only` for 1 million clips and for 100,000, which are links to a synthetic one
ray       the time on a Ray of two nodes with one core each, over that of the local pool on two cores; and whether
          the shards are the same bytes, also when the worker node is killed half-way
"""

import argparse
import hashlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measuring import PROGRAM, output

ROOT = Path(__file__).resolve().parents[2]
TEXT = "and this is about as much as somebody would say in a clip of six seconds, number"


def write_clips(folder: Path, clips: int) -> list[str]:
    """Folders of a thousand clips."""
    sound = next((ROOT / "whisper_train/demo").glob("*/*.opus")).read_bytes()
    names = [f"speaker{number // 1000:04d}/clip{number:07d}.opus" for number in range(clips)]
    for number, name in enumerate(names):
        if number % 1000:
            os.link(folder / names[number - number % 1000], folder / name)
        else:
            (folder / name).parent.mkdir(parents=True)
            (folder / name).write_bytes(sound)
    return names


def manifests(layout: str, names: list[str]) -> dict[str, list[str]]:
    """The lines of each file that describes the clips."""
    rows = [(name, f"{TEXT} {number}", name.partition("/")[0]) for number, name in enumerate(names)]
    if layout == "table":
        return {"metadata.csv": ["file_name,text,speaker", *('{},"{}",{}'.format(*row) for row in rows)]}
    if layout == "nemo":
        return {
            "all.json": [json.dumps(dict(zip(("audio_filepath", "text", "speaker"), row, strict=True))) for row in rows]
        }
    files = ("wav.scp", "text", "utt2spk") if layout == "kaldi" else ()
    return {file: [f"u{number} {row[at]}" for number, row in enumerate(rows)] for at, file in enumerate(files)}


def planning(scratch: Path, layouts: list[str]) -> None:
    peaks = {layout: [] for layout in layouts}
    for clips in (100_000, 1_000_000):
        names = write_clips(source := scratch / f"corpus-{clips}", clips)
        for layout in layouts:
            for file in (files := manifests(layout, names)):
                (source / file).write_text("\n".join(files[file]) + "\n")
            words, began = (
                ["prepare", source, scratch / f"{layout}-{clips}", "--extract", "none", "--plan-only"],
                time.perf_counter(),
            )
            peaks[layout].append(int(output(sys.executable, __file__, "peak", *PROGRAM, *words)))
            print(
                f"{layout:<8}{clips:>10,} clips: {peaks[layout][-1] / 1e3:.0f} MB, {time.perf_counter() - began:.0f} s",
                flush=True,
            )
            for file in files:
                (source / file).unlink()
    for layout, (small, large) in peaks.items():
        print(f"{layout:<8} {large / small:.2f} times the memory")


def report_peak(command: list[str]) -> None:
    """Print a command's peak memory in kB. This process is small, so what the command inherits does not count."""
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    sys.exit(1) if status else print(usage.ru_maxrss)


def on_ray(scratch: Path, corpus: str, flags: list[str]) -> None:
    sys.path.insert(0, str(ROOT / "tests"))
    from ray_cluster import two_nodes

    def timed(name: str, *more: str) -> float:
        began = time.perf_counter()
        output(*PROGRAM, "prepare", corpus, scratch / name, *flags, *more)
        return time.perf_counter() - began

    def hashes(name: str) -> dict[Path, str]:
        tars = (scratch / name).rglob("*.tar")
        return {path.relative_to(scratch / name): hashlib.sha256(path.read_bytes()).hexdigest() for path in tars}

    local = timed("local")
    with two_nodes() as (address, kill_worker_node):
        ray = timed("ray", "--ray", address)
        print(f"local pool {local:.0f} s, Ray {ray:.0f} s: {ray / local:.2f} times", flush=True)
        jobs = len(list((scratch / "local").glob("*/audio/*.tar")))
        job = subprocess.Popen(
            [*PROGRAM, "prepare", corpus, scratch / "killed", *flags, "--ray", address], stdout=subprocess.DEVNULL
        )
        while job.poll() is None and len(list((scratch / "killed").glob("unfinished/done/*.jsonl"))) < jobs / 2:
            time.sleep(0.2)
        kill_worker_node()
        job.wait()
    for name in ("ray", "killed"):
        same = hashes(name) == hashes("local")
        print(f"{name}: the {len(hashes('local'))} tars are {'the same' if same else 'NOT the same'}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["peak"]:
        sys.exit(report_peak(sys.argv[2:]))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["planning", "ray"])
    parser.add_argument("corpus", nargs="?")
    parser.add_argument("--layouts", nargs="+", default=["table", "nemo", "folder", "kaldi"])
    arguments, others = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.part == "ray":
            on_ray(Path(folder), arguments.corpus, others)
        else:
            planning(Path(folder), arguments.layouts)
