"""Shards and runs on a real S3 server, and on a web server that misbehaves."""

import http.server
import json
import os
import re
import shutil
import signal
import threading
import time
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
from filelock import FileLock
from helpers import (
    ROOT,
    assert_same_run,
    feed_of,
    keys_of,
    lines,
    metric,
    read,
    refused,
    run,
    started,
    token_shards,
    toy,
    wait_until,
)

from whisper_train.api import Sources, UserError
from whisper_train.data.order.batching import Batching, Share
from whisper_train.data.order.plan import Plan
from whisper_train.support import remote
from whisper_train.workflows.check.dataset import check

ALL = sorted(f"k{number}" for number in range(100))


class Handler(http.server.SimpleHTTPRequestHandler):
    """Serves ranges if the server has `ranges`, and commits the server's next fault for each shard that is fetched."""

    def log_message(self, *_):
        pass

    def do_GET(self):
        path, server = Path(self.translate_path(self.path)), self.server
        if path.suffix not in (".tar", ".gz") or not path.is_file():
            return super().do_GET()
        server.fetched[path.name] += 1
        fault = (server.faults[server.fetched[path.name] - 1 :] or [server.always])[0]
        data, asked = path.read_bytes(), re.match(r"bytes=(\d+)-", self.headers.get("Range", ""))
        if fault == "drop":
            return None
        if fault == "busy":
            return self.send_error(503)
        start = int(asked[1]) if asked and server.ranges else 0
        body = data[start:]
        self.send_response(206 if start else 200)
        if fault != "truncate silently":
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if fault == "corrupt":
            body = body[:700] + bytes([body[700] ^ 1]) + body[701:]
        self.wfile.write(body[: len(body) // 2] if fault in ("stall", "truncate", "truncate silently") else body)
        time.sleep(1.5 * (fault == "stall"))
        return None


@pytest.fixture
def web(data, monkeypatch):
    monkeypatch.setenv("WHISPER_TRAIN_TIMEOUT_SECONDS", "1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=str(data)))
    server.faults, server.always, server.ranges, server.fetched = [], None, True, Counter()
    server.url = f"http://127.0.0.1:{server.server_port}"
    server.feed = partial(feed_of, f"{server.url}/train-{{0..2}}.tar", validation=[f"{server.url}/validation-0.tar"])
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("indexed", [True, False])
def test_dropped_stalled_and_truncated_replies_lose_nothing(web, data, indexed, ranges):
    if indexed:
        check(Sources([str(data)]))  # leaves .index/ beside the shards, where the server finds it
    web.faults, web.ranges = ["drop", "truncate", "busy", "stall", "truncate silently"], ranges
    feed = web.feed()
    assert feed.exact == indexed and not web.fetched
    assert keys_of(feed) == ALL and min(web.fetched.values()) > 5


def test_a_shard_that_arrives_wrong_is_fetched_again_and_then_refused(web, data):
    check(Sources([str(data)]))
    web.faults = ["corrupt"]
    assert keys_of(web.feed()) == ALL and set(web.fetched.values()) == {2}
    shutil.rmtree("cache/shards")
    web.always = "corrupt"
    with pytest.raises(UserError, match=r"train-\d.tar does not match its index"):
        read(web.feed())
    assert not list(Path("cache/shards").glob("*.tar"))


def test_a_server_that_stays_down_and_a_missing_shard_are_named(web):
    with pytest.raises(UserError, match=r"train-7\.tar does not exist"):
        feed_of(f"{web.url}/train-7.tar")
    web.always = "busy"
    with pytest.raises(UserError, match="cannot be reached after 6 tries: 503"):
        read(web.feed())


def test_ranks_and_workers_share_one_download(web, data):
    check(Sources([str(data)]))
    feed = web.feed()
    ranks = [feed.steps(range(1, 14), Share(rank, 2), workers=2) for rank in (0, 1)]
    assert sorted(key for steps in zip(*ranks, strict=True) for step in steps for key in step.keys) == ALL
    assert set(web.fetched.values()) == {1}


def test_the_cache_stays_within_its_bound(monkeypatch):
    folder = token_shards("packed", [30] * 12, suffix=".tar.gz")
    feed = feed_of(folder)
    shard_bytes = max(tars[0].plain_size for tars in feed.tables[0].tars)
    feed.plan = Plan(
        [feed.tables[0].counts], feed.fetcher.seconds, Batching(size=8), 0, window_samples=60, window_steps=1
    )
    feed.fetcher.cache.max_bytes, seen = 5 * shard_bytes, []
    for step in feed.once(Share(), workers=0):
        seen += step.keys
        with FileLock("cache/shards/evict.lock"):
            assert sum(path.stat().st_size for path in Path("cache/shards").glob("*.tar")) <= 5 * shard_bytes
    assert len(set(seen)) == len(seen) == 360
    monkeypatch.setenv("WHISPER_TRAIN_CACHE_GB", "0.0001")
    with pytest.raises(UserError, match="Set cache_gb"):
        feed_of(folder)


def test_check_stores_an_index_with_which_another_machine_trains_exactly(bucket, data, monkeypatch):
    url, client = bucket
    client.put(str(data), f"{url}/speech", recursive=True)
    assert not feed_of(f"{url}/speech").exact and keys_of(feed_of(f"{url}/speech")) == ALL
    assert "index of 4 remote shards" in run("check", f"{url}/speech", "--store-index").out
    monkeypatch.setenv("WHISPER_TRAIN_CACHE_DIR", "another machine")
    assert feed_of(f"{url}/speech/train-*.tar").exact and not Path("another machine/shards").exists()
    run(*toy(f"{url}/speech", name="far"))
    run(*toy(data, name="near"))
    assert_same_run("checkpoints/far", "checkpoints/near")


def test_a_run_at_a_url_uploads_before_it_exits_and_resumes_on_an_empty_machine(bucket, data, notes):
    url, client = bucket
    flags = ["--validate-every-n-steps", 2, "--keep-best", 2]
    words = toy(data, "--checkpoint-dir", f"{url}/runs", *flags, model="--ballast 3000000", steps=30)
    with started(words, {"TOY_SLEEP": "0.1"}) as job:
        wait_until(lambda: len(lines(notes / "steps")) >= 5)  # while the checkpoint of step 4 is on its way
        assert "being trained by another job" in second_job(f"{url}/runs/run", job)
        os.killpg(job.pid, signal.SIGTERM)
        assert job.wait(30) == 143
    stopped = int(lines(notes / "steps")[-1])
    shutil.rmtree("cache")
    assert run(*words).json["resumed_from_step"] == stopped < 30
    client.get(f"{url}/runs/run", "downloaded", recursive=True)
    run(*toy(data, *flags, model="--ballast 3000000", steps=30))
    assert_same_run("downloaded", "checkpoints/run")
    assert sorted(path.name for path in Path("downloaded").glob("*.ckpt")) == sorted(
        path.name for path in Path("checkpoints/run").glob("*.ckpt")
    )


def second_job(location, job):
    """What a second job on the same machine is told."""
    from whisper_train.runs.folder import open_run

    with pytest.raises(UserError) as error, open_run(location):
        pass
    assert job.poll() is None
    return error.value.problem


def test_a_dead_jobs_lease_from_another_host_is_taken_over_and_a_live_one_is_not(bucket, data, monkeypatch):
    from whisper_train.runs.lease import Lease

    url, client = bucket
    monkeypatch.setenv("WHISPER_TRAIN_LEASE_SECONDS", "4")
    words = toy(data, "--checkpoint-dir", url)
    Path("other host").mkdir()
    with Lease(f"{url}/run", Path("other host")):
        assert "being trained by another job, on" in refused(*words)
    client.pipe(f"{url}/run/.lease", json.dumps({"token": "dead", "place": "node7 0", "beat": 5}).encode())
    assert "A job on node7 had this run" in run(*words).err
    client.get(f"{url}/run", "downloaded", recursive=True)
    assert len(metric("downloaded", "train_loss")) == 12 and not client.exists(f"{url}/run/.lease")


@pytest.mark.skipif("config.getoption('--s3') == 'seaweedfs'", reason="it makes the bucket")
def test_a_bucket_that_does_not_exist_is_refused_before_training(bucket, data):
    assert "bucket does not exist" in refused(*toy(data, "--checkpoint-dir", "s3://no-such-bucket/runs"))


def test_more_than_a_thousand_keys_under_one_prefix_are_all_listed(bucket):
    """A listing comes in pages of a thousand."""
    url, client = bucket
    clip = (
        ROOT / "whisper_train/demo" / lines(ROOT / "whisper_train/demo/metadata.csv")[1].partition(",")[0]
    ).read_bytes()
    client.pipe({f"{url}/corpus/clips/{number:04d}.opus": clip for number in range(1003)})
    client.pipe(f"{url}/corpus/last.opus", clip)
    assert "with 1,004 recordings" in run("prepare", f"{url}/corpus", "data", "--dry-run").out
    assert len(remote.list_files(f"{url}/corpus/clips")) == 1003
