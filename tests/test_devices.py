"""Every task on a GPU: the host does not wait, the kernels exist, and small gradients survive."""

from collections import defaultdict
from copy import deepcopy
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
import torch
import torchgen
import yaml
from fake_gpu import FakeGpu
from tiny_jobs import job_and_batches, write_inputs
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from whisper_train.contract.protocols import SetsUp, loss_terms, offers
from whisper_train.families.encoders.objectives import Apc
from whisper_train.families.recognition.encoders import GruBlock
from whisper_train.families.whisperspeech.vq_stoks import Bottleneck
from whisper_train.nn import deferred
from whisper_train.nn.blocks import repeated_blocks
from whisper_train.nn.recurrent import keep_out_of_fp16
from whisper_train.support.transfers import keep_host_copies
from whisper_train.train.job import assemble
from whisper_train.workflows.request import make_request

TASKS = {
    "s2a micro --depth 1 --heads 1 --quantizers 2": "tokens",
    "s2a micro --depth 1 --heads 1 --quantizers 2 --pattern depth": "tokens",
    "t2s micro --depth 1 --heads 1 --speaker-vectors": "tokens",
    "vq_stoks tiny-whisper --codes 16 --code-width 8 --window-seconds 3": "tokens",
    "whisper tiny-whisper --method lora --lora-rank 2": "tokens",
    "ctc micro --subsampling 4": "tokens",
    "ctc --encoder layer-norm": "tokens",
    "transducer micro --depth 1 --streaming --units characters": "tokens",
    "seq2seq micro --depth 1 --units characters": "tokens",
    "pretrain tera --size micro": "tokens --crop-seconds 1",
    "pretrain apc --size micro": "tokens --crop-seconds 1",
    "pretrain distil --teacher group-norm": "tokens",
    "probe group-norm --head ctc": "tokens",
    "probe tiny-whisper --head verify --upstream-lr-scale 0.1": "tokens",
    "acoustic micro": "frames",
    "acoustic micro --architecture speech": "frames",
    "variance micro": "frames",
    "vocoder micro": "frames",
}
# torch's CTC loss copies its targets and lengths to a CUDA device by itself, with blocking copies.
CTC_WAITS = ["a blocking copy to the device", "_ctc_loss", "_ctc_loss_backward"]


def has_ctc_loss(task):
    return any(name in task for name in ("ctc", "transducer", "seq2seq"))


@pytest.fixture(scope="module")
def _inputs(tmp_path_factory):
    return write_inputs(tmp_path_factory.mktemp("inputs"))


@pytest.mark.parametrize("task", TASKS)
def test_deferred_weights_are_those_of_an_ordinary_build(task, _beside_inputs, monkeypatch, capsys):
    monkeypatch.setattr(deferred, "LEAST_VALUES", 16)
    request = make_request({"task": task, "input_dir": TASKS[task], "batch_size": 2, "max_steps": 10}, None)
    ordinary, later = (assemble(replace(request, sharded=sharded)).model for sharded in (False, True))
    assert any(isinstance(each, deferred.Deferred) for each in later.parameters()), capsys.readouterr().err
    deferred.materialise(later)
    torch.testing.assert_close(later.state_dict(), ordinary.state_dict(), rtol=0, atol=0)
    tags = [
        [(name, each.requires_grad, vars(each).keys() - {"_is_param"}) for name, each in model.named_parameters()]
        for model in (ordinary, later)
    ]
    assert tags[0] == tags[1]


@pytest.fixture
def _beside_inputs(_inputs, tmp_path):
    for folder in _inputs.iterdir():
        (tmp_path / folder.name).symlink_to(folder)


@cache
def native_functions():
    """The entries of the installed torch's list of kernels, by operator and then by overload."""
    path, found = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml", defaultdict(dict)
    for entry in yaml.load(path.read_text(), yaml.CSafeLoader):
        name, _, overload = entry["func"].partition("(")[0].partition(".")
        found[name][overload or "default"] = entry
    return found


def runs_on_mps(operator):
    name, _, overload = operator.partition(".")
    overloads = native_functions()[name]
    if not (entry := overloads.get(overload or "default")):  # torch makes it from another overload
        return bool(overloads) and all(runs_on_mps(f"{name}.{each}") for each in overloads)
    if "structured_delegate" in entry:
        return runs_on_mps(entry["structured_delegate"])
    backends = {each for names in entry.get("dispatch", ["Composite"]) for each in names.split(", ")}
    if "MPS" in backends or not any(each.startswith("Composite") for each in backends):
        return "MPS" in backends
    return overload == "out" or "out" not in overloads or runs_on_mps(f"{name}.out")  # which a composite calls


def test_the_list_of_kernels_is_read_rightly():
    assert all(map(runs_on_mps, ["mm.default", "add.Tensor", "view.default", "arange.default", "linspace.default"]))
    assert not any(map(runs_on_mps, ["_cudnn_rnn.default", "mkldnn_rnn_layer.default", "no_such.default"]))


@pytest.mark.usefixtures("_beside_inputs")
@pytest.mark.parametrize("task", TASKS)
def test_a_step_has_its_kernels_on_mps_and_does_not_wait_for_cuda(task):
    job, (batch,) = job_and_batches(task, TASKS[task], steps=1)
    with torch.no_grad():
        torch.manual_seed(0)
        expected = sum(loss_terms(deepcopy(job.model)(*batch)).values())
    with FakeGpu("mps") as gpu:
        model = gpu.place(job.model)
        torch.manual_seed(0)
        loss = gpu.step(model, gpu.place(batch), dtype=torch.float32)
    used = set(gpu.operators) - {"_cudnn_rnn.default"}  # on MPS a GRU is made of plain operators
    assert [each for each in used if not runs_on_mps(each)] == [] and torch.float64 not in gpu.dtypes
    assert loss == pytest.approx(expected.item(), rel=1e-4)

    with FakeGpu() as gpu:
        gpu.step(gpu.place(job.model), gpu.place(batch))
    assert [wait.partition(",")[0] for wait in gpu.waits] == CTC_WAITS * has_ctc_loss(task), gpu.waits


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.usefixtures("_beside_inputs")
@pytest.mark.parametrize("task", [task for task in TASKS if not has_ctc_loss(task)])
def test_a_real_gpu_is_not_waited_for(task):
    job, batches = job_and_batches(task, TASKS[task])
    model = job.model.cuda()
    if offers(model, SetsUp):
        model.setup(torch.device("cuda", 0))
    for batch, mode in zip(batches, ["default", "error"], strict=True):  # the first pass loads the libraries
        moved = [each.cuda() if torch.is_tensor(each) else each for each in batch]
        keep_host_copies(moved, batch)
        torch.cuda.set_sync_debug_mode(mode)
        try:
            with torch.autocast("cuda", torch.bfloat16):
                loss = sum(loss_terms(model(*moved)).values())
            loss.backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert loss.isfinite()


class Recurrent(nn.Module):
    """Its loss is as small for each frame as a mean over a large batch is."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return None, 1e-9 * self.layer(x)[0].float().sum()


def recurrent_layers():
    keep_out_of_fp16(users := nn.GRU(8, 8, 2, bidirectional=True))
    return [users, GruBlock(8, 0).backwards, Apc(8, 2, 3, {}).layers[1]]


def test_a_grus_small_gradients_survive_bf16_autocast():
    def gradient(layer, dtype):
        with FakeGpu() as gpu:
            gpu.step(model := gpu.place(Recurrent(layer)), gpu.place([x]), dtype=dtype)
        return model.layer.weight_ih_l0.grad.held

    x = torch.randn(2, 5, 8)
    assert not gradient(nn.GRU(8, 8), torch.bfloat16).any()
    for layer in recurrent_layers():
        Recurrent(layer)(x)[1].backward()
        torch.testing.assert_close(gradient(layer, torch.bfloat16), layer.weight_ih_l0.grad, atol=0, rtol=1e-4)
        assert not gradient(layer, torch.float16).any(), "fp16 has a loss scaler, and keeps its faster kernel"


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cudnn_keeps_small_gradients_under_bf16_autocast():
    keep_out_of_fp16(lstm := nn.LSTM(8, 8))
    x = torch.randn(2, 5, 8).bfloat16()
    for layer in (lstm, *recurrent_layers()):
        with torch.autocast("cuda", torch.bfloat16):
            loss = (moved := Recurrent(deepcopy(layer)).cuda())(x.cuda())[1]
        loss.backward()
        Recurrent(layer)(x.float())[1].backward()
        found, expected = moved.layer.weight_ih_l0.grad.cpu(), layer.weight_ih_l0.grad
        assert (found - expected).norm() < 0.02 * expected.norm()


def test_dead_codes_are_revived_on_a_gpu_as_on_a_cpu():
    bottleneck, states, real = Bottleneck(64, 1, 16, 4, 1, 0.9), torch.randn(1, 1, 64), torch.ones(1, 25, dtype=bool)
    states, before = states + 0.1 * torch.randn(1, 50, 64), bottleneck.quantizer.codebook.clone()
    with FakeGpu() as gpu:
        (moved := gpu.place(bottleneck)).place(gpu.device, shared=False)
        moved(gpu.place(states), real)
        found = {name: each.held for name, each in moved.quantizer.state_dict().items()}
    codes = bottleneck(states, real)[1]
    expected, dead = bottleneck.quantizer.state_dict(), [code for code in range(16) if code not in codes]
    torch.testing.assert_close(found["_codebook.cluster_size"], expected["_codebook.cluster_size"])
    ours, theirs = (each["_codebook.embed"][0] for each in (found, expected))
    torch.testing.assert_close(ours[codes], theirs[codes])
    assert len(dead) > 8 and len(ours.unique(dim=0)) == 16
    assert (ours[dead] @ theirs[dead].T).min() > 0.8 > (before[dead] @ theirs[dead].T).min()


@pytest.mark.usefixtures("_beside_inputs")
@pytest.mark.parametrize(
    "task",
    [
        "pretrain distil --teacher layer-norm",
        "probe layer-norm --head verify --upstream-lr-scale 1",
        "probe by_clip.py --head verify --upstream-lr-scale 1",
    ],
)
def test_no_sharded_block_is_called_once_for_each_clip(task):
    Path("by_clip.py").write_text(BY_CLIP)
    job, (batch,) = job_and_batches(task, steps=1)
    calls = []
    for block in (blocks := repeated_blocks(job.model)):
        block.register_forward_pre_hook(lambda block, _: calls.append(block))
    job.model(*batch)
    assert len(batch[0]) == 2 and len(calls) == len(set(calls)) == len(blocks)


@pytest.fixture
def shard():
    """A function that shards a model over this process alone, and sets it up."""
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield lambda model: fully_shard(model, mesh=init_device_mesh("cpu", (1,))).setup(torch.device("cpu"))
    torch.distributed.destroy_process_group()


@pytest.mark.usefixtures("_beside_inputs")
def test_a_cached_upstream_is_sharded_whole_and_still_knows_its_cache(shard):
    model = job_and_batches("probe group-norm --head verify", steps=0)[0].model
    assert repeated_blocks(model) == []
    shard(model)
    assert model.upstream.identity() == model.cached


@pytest.mark.usefixtures("_beside_inputs")
def test_a_sharded_whisper_drops_no_layers(shard):
    model = job_and_batches("whisper tiny-whisper", steps=0)[0].model
    (decoder := model.whisper.model.decoder).layerdrop = 0.5
    model.setup(torch.device("cpu"))
    assert decoder.layerdrop == 0.5
    shard(model)
    assert decoder.layerdrop == 0


BY_CLIP = """
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

class Upstream(nn.Sequential):
    def features(self, audio):
        return self(torch.tensor(audio.wave[:400]).view(1, 100, 4))

def make_upstream():
    return Upstream(*(nn.Sequential(nn.Linear(4, 4)) for _ in range(2)))
"""
