"""Lanes and the catalogue: each node reads its own shards, and start-up opens few indexes."""

import hashlib
import http.server
import json
import os
import shutil
import signal
import threading
from collections import Counter
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    feed_of,
    free_port,
    keys_of,
    lines,
    metric,
    on_nodes,
    refused,
    run,
    started,
    token_members,
    token_shards,
    tokens,
    toy,
    wait_until,
    write_tar,
)
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from whisper_train.api import Sources, UserError
from whisper_train.data.loading.loaders import survey, using_loader
from whisper_train.data.order.batching import Batching, Share, within_budget
from whisper_train.data.order.lanes import LanePlan, lanes_of
from whisper_train.data.shards import catalogue, index
from whisper_train.workflows.check.dataset import check

seeded = settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
datasets = st.lists(st.lists(st.integers(0, 60), min_size=1, max_size=10).filter(any), min_size=1, max_size=3)
batchings = st.builds(
    Batching,
    st.integers(8, 30),
    st.none() | st.floats(30, 300),
    st.integers(1, 2),
    st.booleans(),
    lanes=st.integers(2, 8),
)


def lane_plan(sizes, batching, seed=0, shares=None, window=80):
    def lengths(source, shard):  # each shard has lengths of its own, as where they are by speaker
        rng = np.random.default_rng([source, shard])
        return rng.lognormal(rng.uniform(0, 1.5), 0.5, sizes[source][shard]).astype(np.float32)

    return LanePlan([np.array(each) for each in sizes], lengths, batching, seed, shares, window, window_steps=2)


def named(plan, step):
    return sorted((piece.source, piece.shard, row) for piece, row, _ in plan.samples(step))


@settings(seeded, max_examples=60)
@given(datasets, batchings, st.integers(1, 8), st.integers(0, 9), st.integers(1, 200))
def test_each_sample_comes_once_an_epoch_and_the_ranks_lanes_make_up_each_step(sizes, batching, world, seed, window):
    assume(max(map(sum, sizes)) >= 60)
    plan = lane_plan(sizes, batching, seed, window=window)
    views = [plan.only(own) for own in {lanes_of(Share(rank, world), batching.lanes)[0] for rank in range(world)}]
    everything = [(at, shard, row) for at, own in enumerate(sizes) for shard, n in enumerate(own) for row in range(n)]
    for epoch in range(2):
        steps = range(plan.steps_in(epoch) + 1, plan.steps_in(epoch + 1) + 1)
        assert sorted(each for step in steps for each in named(plan, step)) == everything
        for step in steps:
            assert named(plan, step) == sorted(each for view in views for each in named(view, step)) != []
            assert batching.seconds or len(plan.samples(step)) <= batching.size * batching.accumulate
            assert all(plan.lengths(*piece[:2])[row] == seconds for piece, row, seconds in plan.samples(step))
            assert {each[:2] for each in named(plan, step)} <= {piece[:2] for piece in plan.pieces(step)}
    assert named(lane_plan(sizes, batching, seed, window=window), steps[-1]) == named(plan, steps[-1])


@settings(seeded, max_examples=100)
@given(st.lists(st.floats(0, 30), max_size=40), st.floats(1, 200))
def test_passes_of_several_lanes_hold_each_sample_once_within_the_budget(seconds, budget):
    seconds.sort(reverse=True)
    runs = within_budget(range(len(seconds)), seconds, budget)
    assert [each for own in runs for each in own] == list(range(len(seconds)))
    assert all(len(own) <= 1 or len(own) * seconds[own[0]] <= budget * 1.0001 for own in runs)


def test_lanes_take_like_lengths_in_a_step_and_a_mix_keeps_its_weights():
    seconds = np.random.default_rng(0).lognormal(1.5, 0.5, (64, 500)).astype(np.float32)
    plan = LanePlan([np.full(64, 500)], lambda _, shard: seconds[shard], Batching(64, lanes=8), 0)
    steps = [[each for *_, each in plan.samples(step)] for step in range(1, plan.steps_in(1) + 1)]
    assert sum(map(sum, steps)) / sum(len(each) * max(each) for each in steps) > 0.93
    mix = lane_plan([[50] * 8, [40]], Batching(16, lanes=4), shares=[0.5, 0.5])
    drawn = Counter(each[0] for step in range(1, mix.steps_in(1) + 1) for each in named(mix, step))
    assert drawn == {0: 220, 1: 220}


@pytest.mark.parametrize(("seconds", "expected"), [(None, "688edd6a2c40e1fb"), (60, "693765057f9b9f3d")])
def test_the_order_in_lanes_never_changes(seconds, expected):
    plan = lane_plan([[50, 0, 31, 60, 7, 44, 58], [20, 9]], Batching(10, seconds, order_version=1, lanes=3), 3)
    steps = [[(*piece[:3], row) for piece, row, _ in plan.samples(step)] for step in range(1, plan.steps_in(3) + 1)]
    assert hashlib.sha256(repr(steps).encode()).hexdigest()[:16] == expected


class Counting(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def copyfile(self, source, target):
        self.server.served.append((self.path, os.fstat(source.fileno()).st_size))
        super().copyfile(source, target)


@pytest.fixture
def web(monkeypatch):
    """A web server with 64 training shards and 4 for validation, their indexes and their catalogue."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    folder = token_shards("served", [12] * 64, validation=0)
    for number in range(4):
        write_tar(folder / f"validation-{number}.tar", token_members(range(1000 + 12 * number, 1012 + 12 * number)))
    check(Sources([str(folder)]))
    feed_of(folder)
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), partial(Counting, directory=str(folder.resolve())))
    server.served, url = [], f"http://127.0.0.1:{server.server_port}"
    server.data = f"{url}/train-{{0..63}}.tar --validation {url}/validation-{{0..3}}.tar"
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def node_commands(words, nodes, **env):
    """The command of each of that many nodes, which have caches of their own."""
    env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    return [
        ([*words, "--num-nodes", nodes], env | {"NODE_RANK": str(node), "WHISPER_TRAIN_CACHE_DIR": f"cache{node}"})
        for node in range(nodes)
    ]


def stop_nodes_after(words, nodes, notes, steps):
    (notes / "steps").unlink(missing_ok=True)
    with ExitStack() as stack:
        commands = enumerate(node_commands(words, nodes, TOY_SLEEP="0.2"))
        jobs = [stack.enter_context(started(*each, log=f"node{number}.log")) for number, each in commands]
        wait_until(lambda: len(set(lines(notes / "steps"))) >= steps)
        jobs[-1].send_signal(signal.SIGTERM)
        assert [job.wait(60) for job in jobs] == [143] * nodes, Path("node0.log").read_text()


def test_four_nodes_download_each_shard_once_and_the_run_goes_on_with_two_and_one(web, notes):
    words = toy(web.data, "--batch-size", 32, "--workers", 0, model="--dropout 0", steps=24, name="")
    on_nodes(node_commands([*words, "--run-name", "unbroken"], 4))
    assert "lanes    8" in Path("node0.log").read_text()
    stored = sum(path.stat().st_size for path in Path("served").glob("*.tar"))
    assert stored < sum(size for _, size in web.served) < 1.15 * stored
    (notes / "train").unlink()
    given = []
    for nodes in (4, 2, 1):
        stop_nodes_after(words, nodes, notes, 3) if nodes > 1 else run(*words)
        calls = [(int(call), keys) for call, *keys in map(str.split, lines(notes / "train"))]
        given += [sorted(k for at, keys in calls if at == call for k in keys) for call in range(1, max(calls)[0] + 1)]
        (notes / "train").unlink()
    (folder,) = Path("checkpoints").glob("toy-*")  # the same command found its run each time
    traced = run("batch", folder, "--steps", "1-24", "--json").json
    assert given == [sorted(traced[str(step)]) for step in range(1, 25)]
    assert sorted(key for step in given for key in step) == sorted(f"k{number}" for number in range(768))
    for key in ("train_loss", "val_loss"):
        assert metric(folder, key) == pytest.approx(metric("checkpoints/unbroken", key), abs=1e-4)


def test_a_run_keeps_its_one_lane_on_more_nodes_and_says_what_that_costs(web):
    words = toy(web.data, "--batch-size", 32, "--workers", 0, steps=2)
    run(*words)
    config = json.loads(Path("checkpoints/run/config.json").read_text())
    del config["settings"]["lanes"], config["origins"]["lanes"]  # as the first release wrote it
    Path("checkpoints/run/config.json").write_text(json.dumps(config))
    on_nodes(node_commands([*words, "--max-steps", 4], 2))
    said = Path("node0.log").read_text()
    assert "Resuming from step 2" in said and "with 1 lane on 2 nodes, up to 2 download a shard" in said
    assert "--lanes was 1, now 2" in refused(*words, "--lanes", 2)


def test_ranks_with_more_and_fewer_passes_agree_with_one_process():
    """One lane's clips are far longer than the others', so its rank needs more passes to stay within the budget."""
    for number in range(8):
        keys = range(1000 * number, 1000 * number + (150 if number else 12))
        members = [(f"k{key}.atoks.npy", np.tile(tokens(key), 1 if number else 12)) for key in keys]
        write_tar(f"data/train-{number}.tar", members)
    write_tar("data/validation-0.tar", token_members(range(9000, 9003)))
    for name, flags in {"one": [], "ddp": ["--devices", 2], "fsdp": ["--devices", 2, "--strategy", "fsdp"]}.items():
        words = toy("data", "--lanes", 8, "--workers", 0, *flags, model="--dropout 0", steps=6, name=name)
        run(*words[: words.index("--batch-size")], "--batch-seconds", 80, *words[words.index("--batch-size") + 2 :])
        for key in ("train_loss", "val_loss"):
            assert metric(f"checkpoints/{name}", key) == pytest.approx(metric("checkpoints/one", key), abs=1e-4)
    feed = feed_of("data", batching=Batching(seconds=80, lanes=8))
    passes = [[len(step.batches) for step in feed.steps(range(1, 7), Share(rank, 2), 0)] for rank in range(2)]
    assert passes[0] != passes[1]


def test_lanes_that_cannot_be_had_are_refused(data):
    assert "a step has only 8 samples" in refused(*toy(data, "--lanes", 9))
    assert "100 samples do not give each lane one" in refused(*toy(data, "--lanes", 200, "--batch-size", 200))
    assert "this data is streamed" in refused(*toy(data, "--lanes", 2, "--loader", "stream"))


def untidy_shards(rng):
    """WhisperSpeech's layout, where some sidecars are in another order, or lack a sample."""
    for shard in range(20):
        keys = range(50 * shard, 50 * shard + rng.integers(1, 30))
        write_tar(f"data/encodec-3kbps/{shard}.tar", token_members(keys))
        keys = [keys, keys[::-1], keys[1:] or keys][rng.choice(3, p=[0.8, 0.1, 0.1])]
        write_tar(f"data/stoks/{shard}.tar", [(f"k{key}.stoks.npy", tokens(key)[0]) for key in keys])


@pytest.mark.parametrize("seed", range(3))
def test_a_catalogue_gives_the_samples_that_the_indexes_give(seed, monkeypatch):
    untidy_shards(np.random.default_rng(seed))

    def seen():
        options = {"allow_missing": True, "max_bad_samples": 999, "max_seconds": 0.7, "batching": Batching(seconds=4)}
        feed = feed_of("data", ("atoks", "stoks"), **options)
        (table,) = feed.tables
        return feed.fingerprint, feed.seconds, table.missing, table.unusable, [feed.keys(step) for step in range(1, 60)]

    outlined = seen()
    assert Path("data/stoks/.index/catalogue").exists() and outlined[3].count > 5
    monkeypatch.setattr(catalogue, "LEAST_SHARDS", 999)
    assert seen() == outlined


def test_start_up_opens_no_index_and_notices_a_shard_that_has_changed(monkeypatch):
    folder = token_shards("data", [5] * 20)
    before = feed_of(folder)
    for cache in ("cache", "another node's"):
        with monkeypatch.context() as patch:
            patch.setenv("WHISPER_TRAIN_CACHE_DIR", cache)
            patch.setattr(index, "load", None)
            assert feed_of(folder).fingerprint == before.fingerprint
    write_tar(folder / "train-3.tar", token_members([777]))
    with pytest.raises(UserError, match=r"train-3\.tar has changed since it was indexed"):
        keys_of(before)
    assert "k777" in keys_of(feed_of(folder)) and feed_of(folder).samples == 96
    for path in (folder / ".index/catalogue", *Path("cache/index").glob("*.catalogue")):
        damaged = path.read_bytes()[:-9]
        path.unlink()
        path.write_bytes(damaged)
    assert feed_of(folder).samples == 96


def test_a_survey_of_a_bucket_stages_no_shard_and_a_server_without_ranges_gives_the_same(bucket, web):
    url, client = bucket
    client.put("served/", f"{url}/data/", recursive=True)

    def surveyed(root):
        shards = Sources([f"{root}/train-{{0..63}}.tar"], validation=[f"{root}/validation-0.tar"])
        with using_loader("auto", nodes=2):
            return [(each["__key__"], each["atoks"].tolist()) for each in survey(shards, ["atoks"], 100)]

    assert surveyed(f"{url}/data") == surveyed("served") and not Path("cache/shards").exists()
    assert surveyed(web.data.partition("/train")[0]) == surveyed("served")
    assert max(Counter(path for path, _ in web.served).values()) <= 2


def test_a_stored_catalogue_spares_a_new_machine_the_indexes(bucket, monkeypatch):
    url, client = bucket
    client.put(f"{token_shards('data', [5] * 20)}/", f"{url}/data/", recursive=True)
    run("check", f"{url}/data", "--store-index")
    shutil.rmtree("cache")
    feed = feed_of(f"{url}/data")
    assert feed.exact and feed.samples == 100 and not list(Path("cache/index").glob("*.idx"))
    assert keys_of(feed) == sorted(f"k{number}" for number in range(100))
