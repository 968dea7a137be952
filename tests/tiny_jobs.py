"""The built-in tasks at their smallest, in this process, on the data of the stored runs."""

import lzma
import shutil
from pathlib import Path

import torch
from helpers import ROOT

from whisper_train.data.order.batching import Share
from whisper_train.optim.groups import train_mode
from whisper_train.train.job import assemble
from whisper_train.workflows.request import make_request


def write_inputs(folder):
    """The datasets `tokens` and `frames`, and the random models `tiny-whisper`, `group-norm` and `layer-norm`."""
    import transformers as hf

    for name in ("tokens", "frames", "tiny-whisper"):
        shutil.copytree(ROOT / "tests/promised/runs-0.1" / name, Path(folder, name))
    for file in list(Path(folder).rglob("*.xz")):
        file.with_suffix("").write_bytes(lzma.decompress(file.read_bytes()))
        file.unlink()
    small = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 16}
    small |= {"conv_dim": [8] * 7, "num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
    for norm in ("group", "layer"):
        torch.manual_seed(0)
        config = hf.Wav2Vec2Config(**small, feat_extract_norm=norm, do_stable_layer_norm=norm == "layer")
        hf.Wav2Vec2Model(config).save_pretrained(Path(folder, f"{norm}-norm"))
        hf.Wav2Vec2FeatureExtractor().save_pretrained(Path(folder, f"{norm}-norm"))
    return folder


def job_and_batches(task, input_dir="tokens", steps=2, **flags):
    """A job whose model is ready to train, and the arguments of its first forward passes."""
    usual = {"batch_size": 2, "max_steps": 10, "workers": 0}
    job = assemble(make_request({"task": task, "input_dir": input_dir, **usual, **flags}, None))
    train_mode(job.model)
    return job, [batch.arguments for step in job.feed.steps(range(1, steps + 1), Share(), 0) for batch in step.batches]
