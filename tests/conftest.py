import contextlib
import json
import os
import sys

import pytest

# Before anything imports torch: the suite runs two tests at a time, and talks to nothing but loopback and the hub.
for name in [name for name in os.environ if name.startswith(("AWS_", "WANDB_", "SLURM_", "WHISPER_TRAIN_", "GOOGLE_"))]:
    del os.environ[name]
os.environ |= {
    "OMP_NUM_THREADS": "1",
    "WANDB_MODE": "offline",
    "ORT_DISABLE_TELEMETRY": "1",
    "WANDB_BASE_URL": "http://127.0.0.1:9",
    "WANDB_ERROR_REPORTING": "false",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps Ray to loopback
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy",
    "AWS_DEFAULT_REGION": "us-east-1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "WHISPER_TRAIN_RETRY_SECONDS": "0.01",
}
pytest.register_assert_rewrite("helpers")


@pytest.fixture(autouse=True)
def _own_folder(request, tmp_path, monkeypatch):
    """Each test has its own working folder and cache, and only the GPU tests see a GPU."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WHISPER_TRAIN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("WANDB_CACHE_DIR", str(tmp_path / "cache"))
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        (tmp_path / "settings.ini").write_text("[train]\naccelerator = cpu\nprecision = 32-true\n")


@pytest.fixture
def data(tmp_path):
    from helpers import token_shards

    return token_shards(tmp_path / "data")


@pytest.fixture
def notes(tmp_path, monkeypatch):
    """The folder in which the toy task notes what it is given."""
    (tmp_path / "notes").mkdir()
    monkeypatch.setenv("TOY_NOTES", str(tmp_path / "notes"))
    return tmp_path / "notes"


@pytest.fixture(scope="session")
def real_speech():
    from helpers import ROOT

    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the real recordings are not in ../shared/data")
    return folder


@pytest.fixture(scope="session")
def whisper_tiny():
    from whisper_train.nn.pretrained import Unavailable, load_pretrained

    try:
        load_pretrained("WhisperModel", "openai/whisper-tiny")
    except Unavailable as error:
        pytest.skip(error.problem)
    return "openai/whisper-tiny"


@pytest.fixture(scope="session")
def small_whisper(whisper_tiny, tmp_path_factory):
    """A folder with a Whisper of random weights, one narrow layer each way, and the real tokens."""
    import torch
    import transformers as hf

    folder, config = tmp_path_factory.mktemp("whisper"), hf.WhisperConfig.from_pretrained(whisper_tiny)
    for side in ("encoder", "decoder"):
        config.update({"d_model": 64, f"{side}_layers": 1, f"{side}_attention_heads": 1, f"{side}_ffn_dim": 64})
    torch.manual_seed(0)
    model = hf.WhisperForConditionalGeneration(config)
    model.generation_config = hf.GenerationConfig.from_pretrained(whisper_tiny, alignment_heads=[[0, 0]])
    model.save_pretrained(folder)
    hf.WhisperTokenizer.from_pretrained(whisper_tiny).save_pretrained(folder)
    hf.WhisperFeatureExtractor().save_pretrained(folder)
    return folder


def _seaweedfs(port, folder):
    """A real object store, whose ports are all on loopback."""
    import subprocess
    import urllib.request

    from helpers import free_port, wait_until

    def answers():
        with contextlib.suppress(OSError):
            return urllib.request.urlopen(f"http://127.0.0.1:{port}/status", timeout=1).status == 200

    keys = {"name": "tests", "credentials": [{"accessKey": "dummy", "secretKey": "dummy"}], "actions": ["Admin"]}
    (folder / "keys.json").write_text(json.dumps({"identities": [keys]}))
    ports = [f"-{part}.port{kind}={free_port()}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")]
    words = ["weed", "server", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-dir=.", "-volume.max=1000", *ports]
    words += ["-master.volumeSizeLimitMB=16", "-master.telemetry=false", "-s3", "-s3.config=keys.json"]
    words += [f"-s3.port={port}", f"-s3.port.grpc={free_port()}", "-s3.port.iceberg=0"]
    with open(folder / "weed.log", "w") as log:
        server = subprocess.Popen(words, cwd=folder, stdout=log, stderr=log)
    try:
        wait_until(answers)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.kill()
        server.wait()


def pytest_addoption(parser):
    parser.addoption("--s3", choices=["moto", "seaweedfs"], default="moto", help="the S3 server; seaweedfs needs weed")


@pytest.fixture(scope="session")
def _s3_server(request, tmp_path_factory):
    from helpers import free_port
    from moto.server import ThreadedMotoServer

    port = free_port()
    if request.config.getoption("--s3") == "seaweedfs":
        yield from _seaweedfs(port, tmp_path_factory.mktemp("seaweedfs"))
        return
    server = ThreadedMotoServer("127.0.0.1", port, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{port}"
    server.stop()


@pytest.fixture
def bucket(_s3_server, monkeypatch, tmp_path):
    """A new bucket on an S3 server on loopback: its URL, and a client."""
    import secrets

    import s3fs

    monkeypatch.setenv("AWS_ENDPOINT_URL", _s3_server)
    client, name = s3fs.S3FileSystem(skip_instance_cache=True, use_listings_cache=False), f"b{secrets.token_hex(6)}"
    client.mkdir(name)
    return f"s3://{name}", client
