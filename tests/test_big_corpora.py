"""Preparing a corpus that is too much for one process: long recordings, Ray, and collections on the disk."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
import soundfile
from corpus_helpers import put
from helpers import ROOT, demo_corpus, feed_of, free_port, read, refused, run, started, wait_until
from hypothesis import given, settings
from hypothesis import strategies as st
from ray_cluster import two_nodes

from whisper_train.api import UserError, prepare
from whisper_train.audio.io import decode
from whisper_train.support import on_disk, reading
from whisper_train.workflows.prepare import worklist

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=40)
MEL = ["--codec", "mel", "--semantic", "mel", "--semantic-codes", 16]


def contents(folder):
    files = [*Path(folder).rglob("*.tar"), Path(folder, "dataset.json"), Path(folder, "sources.jsonl")]
    return {path.relative_to(folder): path.read_bytes() for path in files}


def long_recording(name, clips=16):
    """Some of the demo's phrases, with pauses between them, in a file of over 8 MB."""
    sounds = [
        decode(path.read_bytes()).resampled(48_000).wave
        for path in sorted((ROOT / "whisper_train/demo").glob("*/*"))[:clips]
    ]
    wave = np.concatenate([part for each in sounds for part in (each, np.zeros(96_000, "f"))])
    soundfile.write(name, np.stack([wave, wave], axis=1), 48_000)
    assert Path(name).stat().st_size > worklist.LONG_BYTES


def test_a_job_that_is_divided_makes_the_shards_that_it_would_make_whole(monkeypatch):
    Path("in").mkdir()
    long_recording("in/talk.wav")
    put("in/broken.wav", "no audio")
    options = {"extract": "none", "shard_samples": 3, "max_seconds": 4, "val_fraction": 0}
    prepare("in", "divided", plan_only=True, **options)
    assert json.loads(Path("divided/unfinished/plan.json").read_text())["jobs"][0]["divided"]
    report = prepare("in", "divided", **options)
    monkeypatch.setattr(worklist, "LONG_BYTES", 1 << 40)
    prepare("in", "whole", **options)
    assert contents("divided") == contents("whole") and len(contents("whole")) > 5
    assert [each["kind"] for each in report["problems"] if each["loses_data"]] == ["bad_audio"]
    assert not Path("divided/unfinished").exists()


def test_ray_makes_the_same_bytes_on_two_nodes_of_which_one_is_killed():
    source, flags = demo_corpus("in", count=24, step=10), [*MEL, "--shard-samples", 1]
    run("prepare", source, "local", *flags)
    with (
        two_nodes() as (address, kill_worker_node),
        started(["prepare", source, "data", *flags, "--ray", address]) as job,
    ):
        wait_until(lambda: len(list(Path("data/unfinished/done").glob("*.jsonl"))) >= 4 or job.poll() is not None)
        kill_worker_node()
        assert job.wait(200) == 0, Path("job.log").read_text()
    assert contents("data") == contents("local") and "Traceback" not in Path("job.log").read_text()


def test_a_local_ray_lists_a_bucket_and_cuts_a_long_recording(bucket):
    url, client = bucket
    Path("in/talks").mkdir(parents=True)
    long_recording("in/talks/talk.wav")
    client.put("in/", f"{url}/in/", recursive=True)
    flags = ["--extract", "none", "--shard-samples", 6, "--max-seconds", 4, "--json"]
    local, on_ray = run("prepare", f"{url}/in", "local", *flags), run("prepare", f"{url}/in", "data", *flags, "--ray")
    assert contents("data") == contents("local") and on_ray.json["guesses"] == local.json["guesses"]
    assert "2 channels are mixed" in on_ray.err and on_ray.err.count("\n") == local.err.count("\n")


def test_an_address_where_no_ray_is_is_refused_at_once():
    source = demo_corpus("in")
    assert "no Ray answers at" in refused("prepare", source, "data", "--ray", f"127.0.0.1:{free_port()}")
    assert "Write HOST:PORT" in refused("prepare", source, "data", "--ray", "cluster") and not Path("data").exists()


def test_copies_at_other_speeds_are_of_training_clips_alone_and_later_recordings_get_them_too():
    flags = ["--extract", "none", "--val-fraction", 0.3]
    run("prepare", demo_corpus("in", count=6), "data", *flags, "--speeds", "0.9, 1, 1.1")
    run("prepare", demo_corpus("in", count=8), "data", "--extract", "none")
    train, held = (
        {each["__key__"]: each for each in read(feed_of("data", ["audio", "text"], split=name))[0]}
        for name in ("train", "validation")
    )
    originals = [key for key in train if "~" not in key]
    assert len(train) == 3 * len(originals) and len(originals) + len(held) == 8
    for key in originals:
        slow = train[f"{key}~speed0900"]
        assert slow["audio"].seconds == pytest.approx(train[key]["audio"].seconds / 0.9, abs=1e-3)
        assert slow["text"] == train[key]["text"]
    assert "was made with --speeds 0.9,1.1" in refused("prepare", "in", "data", "--speeds", "0.95")
    assert "needs a validation split" in refused("prepare", "in", "new", "--speeds", "0.9", "--val-fraction", 0)
    assert "is shards" in refused("prepare", "data", "new", "--speeds", "0.9")
    assert "numbers from 0.8 to 1.25" in refused("prepare", "in", "new", "--speeds", "0,9;1,1")


@seeded
@given(st.lists(st.tuples(st.text("ab\udc80", max_size=2), st.integers()), max_size=120), st.slices(120))
def test_collections_on_the_disk_agree_with_those_in_memory(pairs, part):
    with pytest.MonkeyPatch.context() as patch:
        for name in ("BLOCK_ITEMS", "RUN_ITEMS", "MERGED_RUNS"):
            patch.setattr(on_disk, name, 3)
        listed = on_disk.DiskList(pairs)
        assert (list(listed), list(reversed(listed)), listed[part]) == (pairs, pairs[::-1], pairs[part])
        assert list(on_disk.sorted_on_disk(pairs, lambda pair: pair[0])) == sorted(pairs, key=lambda pair: pair[0])
        table = on_disk.DiskDict(pairs)
        assert list(table.items()) == list(dict(pairs).items()) and len(table) == len(dict(pairs))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1251"])
@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_a_text_read_in_blocks_is_the_text_read_whole(encoding, end, monkeypatch):
    rows = [f"clip{number}.wav|plain words" for number in range(90)]
    rows += [f"clip{number}.wav|Съешь же ещё этих мягких французских булок, да выпей чаю" for number in range(90)]
    monkeypatch.setattr(reading, "BLOCK_BYTES", 1001)
    data = end.join(rows).encode(encoding)
    assert list(reading.decode_lines(io.BytesIO(data), "file", "cp1251", "")) == rows
    if encoding == "utf-8":
        with pytest.raises(UserError, match="line 181, is not in utf-8"):
            list(reading.decode_lines(io.BytesIO(data + b"\n\xff"), "file", None, ""))
