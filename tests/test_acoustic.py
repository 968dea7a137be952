"""Phonemes, durations and pitch: from corpora, through `acoustic`, to a rendered score."""

import json
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from helpers import ROOT, demo_corpus, feed_of, metric, read, refused, run, stored, train

from whisper_train.api import Audio, UserError, load_model
from whisper_train.audio.io import decode
from whisper_train.codecs.spectra import MelSettings, Pitch
from whisper_train.families.voice.vocoders import HifiGan
from whisper_train.text.durations import to_frames

RATE = 22_050


def sung(hertz, seconds=0.9):
    """Noise for the first 0.3 s, and then a buzz."""
    times = np.arange(int(seconds * RATE)) / RATE
    buzz = sum(np.sin(2 * np.pi * hertz * number * times) / number for number in range(1, 20))
    return np.where(times < 0.3, np.random.default_rng(0).normal(size=len(times)) / 9, buzz) / 4


def singer(folder, rows):
    Path(folder, "wavs").mkdir(parents=True)
    for number, row in enumerate(rows):
        soundfile.write(f"{folder}/wavs/{row.partition(',')[0]}.wav", sung(150 + 20 * number), RATE)
    Path(folder, "transcriptions.csv").write_text("\n".join(["name,ph_seq,ph_dur", *rows]) + "\n")


def columns(data):
    return {
        each["__key__"]: each
        for split in ("train", "validation")
        for each in read(feed_of(data, ["mel", "f0", "durations", "phonemes"], split=split))[0]
    }


def score(**changes):
    segment = {
        "offset": 0.5,
        "ph_seq": "s a",
        "ph_dur": "0.3 0.6",
        "f0_seq": " ".join(["200"] * 90),
        "f0_timestep": "0.01",
    }
    Path("song.ds").write_text(json.dumps([segment, segment | {"offset": 2} | changes]))
    return "song.ds"


@pytest.mark.parametrize("seed", range(20))
def test_durations_add_up_to_the_frames_and_never_drift(seed):
    rng = np.random.default_rng(seed)
    seconds, rate = rng.exponential(0.05, rng.integers(1, 400)), rng.uniform(50, 100)
    frames = to_frames(seconds, rate, total := round(seconds.sum() * rate))
    assert (
        frames.sum() == total and frames.min() >= 0 and np.abs(frames.cumsum() - seconds.cumsum() * rate).max() <= 0.5
    )


def test_a_diffsinger_corpus_is_checked_learnt_sung_and_tuned():
    faults = {
        "few,s a,0.9": "2 phonemes and 1 durations",
        "minus,s a,-0.1 1": "-0.1, is negative",
        "long,s a,1 1": "add up to 2.00 s",
    }
    singer("in", [*(f"good{number},s a,0.3 0.6" for number in range(8)), *faults])
    problems = run("prepare", "in", "data", "--for", "acoustic", "--json").json["problems"]
    for row, cause in faults.items():
        assert sum(row.partition(",")[0] in each["where"] and cause in each["detail"] for each in problems) == 1
    first = columns("data")["wavs/good0"]
    assert first["durations"].tolist() == [26, 52] and first["mel"].shape == (80, 78) and not first["f0"][:22].any()
    assert np.median(first["f0"][30:]) == pytest.approx(150, abs=2)

    train("acoustic micro", "data", "--tunables", "--flow-start 0.95 --auxiliary-mult 5", steps=60)
    assert all(
        metric("acoustic", key) for key in ("losses/flow", "losses/auxiliary", "lr-Muon/default", "lr-AdamW/default")
    )
    assert {"step-000060-mel-1.png", "step-000060-generated-1.wav"} <= {
        path.name for path in Path("acoustic/samples").iterdir()
    }
    run("infer", "acoustic", score(), "--key-shift", 12, "-o", "song.wav")
    song = decode(Path("song.wav").read_bytes())
    f0 = Pitch(MelSettings().record("f0")).encode(song)
    assert song.seconds == pytest.approx(2.9, abs=0.02) and not song.wave[: RATE // 2].any() and not f0[46:65].any()
    assert np.median(f0[75:115]) == pytest.approx(400, rel=0.02)
    assert "song.ds, segment 2: the model does not know the phoneme o" in refused(
        "infer", "acoustic", score(ph_seq="s o"), "-o", "no.wav"
    )
    for changes, cause in (
        ({"ph_dur": "0.9"}, "2 phonemes and 1"),
        ({"ph_dur": "-1 2"}, "negative"),
        ({"f0_seq": "200"}, "pitch ends"),
    ):
        with pytest.raises(UserError, match=f"segment 2: .*{cause}"):
            load_model("acoustic").infer(score(**changes))

    for name in ("ann", "bob"):
        singer(f"more/{name}/raw", [f"{name}{number},b a,0.3 0.6" for number in range(3)])
    run("prepare", "more", "others", "--for", "acoustic")
    train("acoustic", "others", "--load-from", "acoustic", "--lr0", 0, name="tuned", steps=1)
    old, new = stored("acoustic"), stored("tuned")
    assert new["info"]["phonemes"] == ["a", "s", "b"] and sorted(new["info"]["speakers"][1:]) == ["ann", "bob"]
    for name in ("model.phonemes.weight", "model.speakers.weight"):
        assert torch.equal(new["state_dict"][name][: len(old["state_dict"][name])], old["state_dict"][name])


def test_durations_come_from_textgrids_or_from_a_ctc_run():
    from praatio import textgrid

    for folder in ("in", "grids"):
        Path(folder).mkdir()
    for name, form in (("a", "long_textgrid"), ("b", "short_textgrid")):
        soundfile.write(f"in/{name}.wav", sung(200), RATE)
        grid = textgrid.Textgrid(0, 0.9)
        grid.addTier(textgrid.IntervalTier("words", [(0.1, 0.8, "ša")], 0, 0.9))
        grid.addTier(textgrid.IntervalTier("phones", [(0.1, 0.3, "ʃ"), (0.3, 0.8, "a")], 0, 0.9))
        grid.save(f"grids/{name}.TextGrid", form, True)
    assert "--transcribe small" in refused("prepare", "in", "data", "--for", "acoustic")
    run("prepare", "in", "data", "--for", "acoustic", "--textgrids", "grids")
    assert [(each["phonemes"], each["durations"].tolist()) for each in columns("data").values()] == [
        ("SP ʃ a SP", [9, 17, 43, 9])
    ] * 2

    source = demo_corpus("spoken")
    run("prepare", source, "letters", "--extract", "none")
    train("ctc micro", "letters")
    (source / "metadata.csv").write_text((source / "metadata.csv").read_text().replace("Three", "Drei ü", 1))
    problems = run("prepare", source, "aligned", "--align", "ctc", "--json").json["problems"]
    assert any(
        each["kind"] == "bad_durations" and "three-yellow" in each["where"] and "'ü'" in each["detail"]
        for each in problems
    )
    timed = [each for each in columns("aligned").values() if each["durations"].size]
    assert len(timed) >= 5 and all(each["durations"].sum() == each["mel"].shape[1] == len(each["f0"]) for each in timed)


def test_a_hifigan_is_read_from_its_authors_files_and_refused_for_other_frames():
    import transformers as hf
    from transformers.audio_utils import mel_filter_bank

    from whisper_train.audio.frontend import mel_filters

    assert np.allclose(
        mel_filters(MelSettings()).T, mel_filter_bank(513, 80, 0, 8000, RATE, "slaney", "slaney"), atol=1e-7
    )
    shape = {"upsample_rates": [16, 16], "upsample_kernel_sizes": [16, 16], "upsample_initial_channel": 8}
    model = hf.SpeechT5HifiGan(hf.SpeechT5HifiGanConfig(**shape, normalize_before=False)).eval()
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.05)
    model.save_pretrained("speecht5")
    weights = {name.replace("upsampler", "ups"): value for name, value in model.named_parameters()}
    for name in [name for name in weights if name.endswith("weight")]:
        weights |= {f"{name}_g": weights[name].norm(dim=(1, 2), keepdim=True), f"{name}_v": 3 * weights.pop(name)}
    Path("gan").mkdir()
    torch.save({"generator": weights}, "gan/generator_v1")
    frames = {"num_mels": 80, "n_fft": 1024, "win_size": 1024, "hop_size": 256, "sampling_rate": RATE, "fmax": 8000}
    Path("gan/config.json").write_text(json.dumps(shape | frames | {"resblock": "1"}))
    mel = MelSettings().log_mel(Audio(sung(200).astype("f"), RATE))
    assert np.allclose(HifiGan("gan", MelSettings())(mel).wave, model(mel.T).detach(), atol=1e-6)
    with pytest.raises(UserError, match="sample_rate 16000, not 22050"):
        HifiGan("speecht5", MelSettings())
    singer("in", ["a,s a,0.3 0.6", "b,s a,0.3 0.6"])
    run("prepare", "in", "data", "--for", "acoustic", "--vocoder", "speecht5")
    train("acoustic micro", "data", steps=1)
    assert load_model("acoustic").infer(score(), vocoder="speecht5").rate == 16_000


def test_the_trainer_knows_no_task():
    text = "".join(path.read_text().lower() for path in (ROOT / "whisper_train/train").glob("*.py"))
    assert not [word for word in ("acoustic", "phoneme", "diffsinger", "upstream", "s2a") if word in text]
