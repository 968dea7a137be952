"""DiffSinger's frames and its NSF-HiFiGAN files."""

import json
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

from whisper_train.api import UserError, prepare
from whisper_train.codecs.spectra import NAMED_FRAMES, MelSettings
from whisper_train.data.datasets import manifest
from whisper_train.families.voice import vocoders
from whisper_train.families.voice.nsf import Generator, Layout
from whisper_train.families.voice.vocoders import HifiGan

DIFFSINGER = NAMED_FRAMES["diffsinger"]
FRAMES = {"n_fft": 2048, "win_size": 2048, "hop_size": 512, "fmin": 40, "fmax": 16000}
SIZES = {
    "sampling_rate": 44100,
    "num_mels": 128,
    "upsample_rates": [8, 8, 2, 2, 2],
    "upsample_kernel_sizes": [16, 16, 4, 4, 4],
    "upsample_initial_channel": 64,
    "resblock_kernel_sizes": [3, 7],
    "resblock_dilation_sizes": [[1, 3, 5], [1, 3, 5]],
}
OLD_NAMES, NEW_NAMES = ("weight_g", "weight_v"), [f"parametrizations.weight.original{each}" for each in (0, 1)]
MEL = torch.tensor(np.random.RandomState(0).normal(-4, 2, (128, 8)), dtype=torch.float32)
F0 = np.array([0, 220, 230, 0, 0, 440, 430, 0.0])
PLACES = slice(100, None, 701)
# What openvpi/DiffSinger's generator (commit 753b7cc) gives at `PLACES`, for `MEL`, `F0` and the files of `publish`,
# after `torch.manual_seed(0)`. The keys are the source, `resblock` and `noise_sigma`.
THEIRS = {
    ("harmonic", "1", 0): [0.398978, 0.232585, 0.22362, 0.370542, 0.254162, 0.345304],
    ("harmonic", "2", 0.1): [0.267065, 0.180364, 0.228625, 0.191347, 0.24749, 0.183392],
    ("mini", "1", 0): [0.182548, 0.175185, 0.174279, 0.190084, 0.202758, 0.151505],
    ("mini", "2", 0.1): [0.086475, 0.084891, 0.137926, 0.217703, 0.087028, 0.169491],
}


def publish(source="harmonic", resblock="1", file="model", names=OLD_NAMES, **changes):
    """A vocoder's folder, with weights that depend on their names and shapes alone."""
    random, weights = np.random.RandomState(0), {}
    for key, value in sorted(Generator(Layout(**SIZES, resblock=resblock), source).state_dict().items()):
        drawn = torch.tensor(random.normal(size=value.shape), dtype=torch.float32)
        if key.endswith("weight") and key.startswith(("conv_", "ups", "resblocks")):
            layer, length = key.removesuffix("weight"), random.uniform(0.3, 0.9, (len(value), 1, 1))
            weights |= {layer + names[0]: torch.tensor(length).float(), layer + names[1]: drawn}
        else:
            weights[key] = drawn * (0.05 if key.endswith("bias") else 0.5)
    Path("nsf").mkdir(exist_ok=True)
    torch.save({"generator": weights}, f"nsf/{file}")
    config = SIZES | FRAMES | {"resblock": resblock} | ({"mini_nsf": True} if source == "mini" else {})
    Path("nsf/config.json").write_text(json.dumps(config | changes))
    return weights


def prepared(data="data", extract="mel", **flags):
    """The frames of each column, after a `prepare`."""
    if not Path("in").exists():
        Path("in").mkdir()
        for hertz in (200, 300):
            soundfile.write(f"in/{hertz}.wav", np.sin(2 * np.pi * hertz * np.arange(8000) / 16_000) / 4, 16_000)
    prepare("in", data, extract=extract, **flags)
    return {name: MelSettings.of(each) for name, each in manifest.read(data)["columns"].items() if "hop" in each}


@pytest.mark.parametrize(("source", "resblock", "sigma"), THEIRS)
def test_the_sound_is_that_of_diffsingers_generator(source, resblock, sigma):
    publish(source, resblock, noise_sigma=sigma)
    audio = HifiGan("nsf", DIFFSINGER)(MEL, F0)
    assert audio.rate == 44_100 and audio.wave.shape == (8 * 512,)
    assert audio.wave[PLACES] == pytest.approx(THEIRS[source, resblock, sigma], abs=2e-5)


def test_every_form_of_the_files_gives_the_same_sound_at_every_call():
    publish(noise_sigma=0.1)
    vocoder = HifiGan("nsf", DIFFSINGER)
    first = vocoder(MEL, F0).wave
    Path("nsf/model").unlink()
    publish(file="model.ckpt", names=NEW_NAMES, noise_sigma=0.1)
    for each in (vocoder, HifiGan("nsf", DIFFSINGER), HifiGan("nsf/model.ckpt", DIFFSINGER)):
        assert np.array_equal(each(MEL, F0).wave, first)
    assert np.isfinite(vocoder(MEL[:, :1], np.zeros(1)).wave).all()
    with pytest.raises(ValueError, match="needs a pitch"):
        vocoder(MEL)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"file": "weights.onnx"}, "has no generator"),
        ({"mini_nsf": True}, "not the generator that its config.json describes"),
        ({"upsample_initial_channel": 32}, "describes: size mismatch"),
        ({"upsample_rates": None}, "describes: .*upsample_rates"),
        ({"hop_size": 256}, "makes 512 samples of a frame, but its hop is 256"),
        ({"sampling_rate": None}, "no positive whole number as sampling_rate"),
        ({"fmax": "high"}, "bands from 40 to 'high'"),
        ({"win_size": 4096}, "above its n_fft"),
        ({"noise_sigma": "low"}, "does not run"),
    ],
)
def test_prepare_refuses_a_vocoder_that_infer_would(changes, cause):
    publish(**changes)
    with pytest.raises(UserError, match=cause):
        prepared(vocoder="nsf")
    assert not manifest.read("data")


def test_weights_that_cannot_be_used_are_refused_for_a_finished_dataset_too():
    prepared(frames="diffsinger")
    weights = publish()
    for stored, cause in (
        ({"generator": weights | {"conv_post.bias": torch.tensor([np.nan])}}, "not numbers"),
        ({"state_dict": weights}, "has to be exported first"),
        ([], "is damaged"),
    ):
        torch.save(stored, "nsf/model")
        with pytest.raises(UserError, match=cause):
            prepared(vocoder="nsf")


def test_the_preset_is_the_vocoders_frames_and_the_vocoder_is_read_once(monkeypatch):
    publish("mini")
    read, paths = vocoders.read_tensors, []
    monkeypatch.setattr(vocoders, "read_tensors", lambda path: paths.append(path) or read(path))
    assert prepared(extract="mel,f0", vocoder="nsf", frames="diffsinger") == {"mel": DIFFSINGER, "f0": DIFFSINGER}
    assert paths == ["nsf/model"]
    assert vocoders.settings_of("nsf").record("slaney") == DIFFSINGER.record("slaney")


def test_frames_that_disagree_are_refused():
    publish()
    assert prepared() == prepared(frames="hifigan") == {"mel": MelSettings()}
    assert prepared("sung", frames="diffsinger") == prepared("sung") == {"mel": DIFFSINGER}
    for data, flags, cause in (
        ("data", {"frames": "diffsinger"}, "--frames diffsinger .* than data has: sample_rate 44100, not 22050"),
        ("data", {"vocoder": "nsf"}, "--vocoder nsf .* than data has"),
        ("data", {"like": "sung"}, "--like sung .* than data has"),
        ("new", {"frames": "hifigan", "vocoder": "nsf"}, "--frames hifigan .* than --vocoder nsf"),
        ("new", {"frames": "diffsinger", "like": "data"}, "--frames diffsinger .* than --like data"),
        ("new", {"frames": "difsinger"}, "Did you mean diffsinger"),
        ("new", {"frames": "diffsinger", "extract": "none"}, "--frames is for the column mel"),
    ):
        with pytest.raises(UserError, match=cause):
            prepared(data, **flags)
