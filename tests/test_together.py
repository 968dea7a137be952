"""A batch that is read at once is the batch that is read sample by sample, faults included."""

import os
import random
import sys

import numpy as np
import pytest
from helpers import feed_of, read, write_tar

from whisper_train.api import BadSample, UserError
from whisper_train.data.loading import fetch
from whisper_train.data.shards import gather
from whisper_train.data.shards.npy import write_npy

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere each sample is read alone")


@pytest.fixture
def together(monkeypatch):
    """Whether each batch was read at once. The page cache is not ours to count on."""
    outcomes, usual = [], fetch.read_together
    monkeypatch.setattr(gather, "CACHED_SHARE", 0)
    monkeypatch.setattr(gather, "MAX_PIECES", 7)
    monkeypatch.setattr(fetch, "read_together", lambda *given: outcomes.append(usual(*given)) or outcomes[-1])
    return outcomes


def odd_array(rng):
    values = np.arange(12).reshape(3, 4)
    fortran = write_npy(values).replace(b"False", b"True ")
    nan, long_header = np.array([1, np.nan], rng.choice("efd")), np.zeros((1,) * 30)
    usable = [values.astype(">i2"), fortran, values.astype("e"), values[:0], values > 3, long_header]
    return rng.choice([*usable, nan, b"", b"no array", write_npy(values)[:-1], write_npy(values) + b"\0"])


def described(sample):
    if isinstance(sample, BadSample):
        return str(sample)
    arrays = {name: value for name, value in sample.items() if isinstance(value, np.ndarray)}
    assert all(each.flags.writeable and each.flags.aligned for each in arrays.values())
    return sample | {name: (value.dtype, value.shape, value.tolist()) for name, value in arrays.items()}


def test_any_members_decode_as_they_do_alone(together):
    rng = random.Random(0)
    for shard in range(3):
        members = []
        for key in (f"é{shard}-{number}" for number in range(40)):
            usual = np.full(rng.randint(1, 300), len(members), "f")
            members += [(f"{key}.atoks.npy", np.full((4, rng.randint(1, 99)), len(members), "i2"))]
            members += [(f"{key}.extra.npy", odd_array(rng) if rng.random() < 0.2 else usual)]
            members += [(f"{key}.txt", key) if shard < 2 else (f"{key}.json", {"text": key})]
        write_tar(f"data/test-{shard}.tar", members)
    fetcher = feed_of("data", ["atoks", "extra", "text"], split="test").fetcher
    for _ in range(300):
        places = [((0, rng.choice([0, 0, 0, 1, 1, 1, 2])), rng.randrange(40)) for _ in range(rng.randint(1, 5))]
        alone = []
        for shard, row in places:
            try:
                alone.append(fetcher.read(*shard, row))
            except BadSample as error:
                alone.append(error)
        assert list(map(described, fetcher.read_all(*zip(*places, strict=True)))) == list(map(described, alone))
    assert 100 < sum(map(bool, together)) < 250


def test_a_shard_that_is_cut_short_under_its_mapping_is_refused(data, together):
    feed = feed_of(data)
    assert len(read(feed)[0]) == 100 and all(together)
    for path in data.glob("train-*.tar"):
        os.truncate(path, 0)
    with pytest.raises(UserError, match="has changed since it was indexed"):
        feed.fetcher.read_all([(0, 0)] * 2, [30, 31])
