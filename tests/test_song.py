"""Scores of notes, several singers and several languages, on a synthetic singer."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, refused, run, stored, train
from test_acoustic import score, singer

from whisper_train.api import UserError, load_model
from whisper_train.audio.io import decode
from whisper_train.codecs.spectra import MelSettings, Pitch

NOTES = {"text": "sa mi", "note_seq": "rest A3 D4 E4", "note_dur": "0.3 0.5 0.4 0.4", "note_slur": "0 0 0 1"}


def synthetic_singer(clips=12):
    """Writes `singer/`, `dictionary.txt` and `song.ds`."""
    runpy.run_path(ROOT / "scripts/recipes/synthetic_singer.py")["write_corpus"](Path(), clips, syllables=3)


def written(**row):
    Path("song.ds").write_text(json.dumps([row]))
    return "song.ds"


def test_notes_and_lyrics_alone_are_sung_in_tune_and_in_time():
    synthetic_singer()
    prepared = run("prepare", "singer", "data", "--for", "variance", "--frames", "diffsinger")
    assert "--task 'variance --size micro'" in prepared.out
    train("variance micro", "data", steps=60)
    train("acoustic micro --architecture speech", "data", "--tunables", "--sampling-steps 2", "--lr0", 0.01, steps=25)
    assert stored("variance")["info"]["on_beat"] == ["SP", "a", "i", "u"]
    assert "--variance RUN" in refused("infer", "acoustic", written(**NOTES), "-o", "song.wav")
    run("infer", "acoustic", "song.ds", "--variance", "variance", "--dictionary", "dictionary.txt", "-o", "song.wav")
    song = decode(Path("song.wav").read_bytes())
    f0 = Pitch(MelSettings().record("f0")).encode(song)
    assert song.rate == 44_100 and song.seconds == pytest.approx(1.6, abs=0.02)
    assert [np.median(f0[at : at + 10]) for at in (40, 80, 115)] == pytest.approx([220, 293.7, 329.6], rel=0.03)

    model = load_model("variance")
    (row,) = model.infer("song.ds", dictionary=["dictionary.txt"])
    seconds = np.array(row["ph_dur"].split(), float)
    assert (row["ph_seq"], row["ph_num"]) == ("SP s a m i", "2 2 1") and seconds[1] > seconds[3]
    assert seconds.cumsum()[[1, 3, 4]] == pytest.approx([0.3, 0.8, 1.6], abs=0.01)
    timed = row | {"ph_dur": "0.1 0.2 0.3 0.2 0.8", "f0_seq": ""}
    assert model.infer(written(**timed))[0]["ph_dur"] == timed["ph_dur"]
    for changes, cause in (
        ({"text": "sa"}, "1 syllables for 2 notes"),
        ({"text": "sa ko"}, "lacks its syllable ko"),
        ({"note_seq": "rest A3 H4 E4"}, "its note H4"),
        ({"note_dur": "1 1"}, "2 of note_dur"),
        ({"note_dur": "1 1 1 1e9"}, "lasts over"),
        ({"ph_seq": "SP s a", "ph_num": "2 1"}, "ph_num has 2 words"),
        ({"ph_seq": "SP s a"}, "no ph_num"),
    ):
        with pytest.raises(UserError, match=f"song.ds, segment 1: .*{cause}"):
            model.infer(written(**NOTES | changes), dictionary=["dictionary.txt"])


def test_a_segment_has_its_own_language_singers_and_seed():
    for name, language in (("ann", "zh"), ("bob", "ja")):
        singer(f"in/{name}", [f"{name}{number},s a,0.3 0.6" for number in range(3)])
        table = Path(f"in/{name}/transcriptions.csv")
        header, *rows = table.read_text().splitlines()
        rows = [f"{row},{language},train" for row in rows[:2]] + [f"{rows[2]},{language},validation"]
        table.write_text("\n".join([f"{header},language,split", *rows]).replace("bob2,s a", "bob2,s o"))
    problems = run("prepare", "in", "data", "--for", "acoustic", "--json").json["problems"]
    assert [each["detail"][:25] for each in problems if each["kind"] == "unseen_phonemes"] == [
        "no training clip has ja/o"
    ]
    train("acoustic micro", "data", "--tunables", "--sampling-steps 2")
    model = load_model("acoustic")
    assert model.info["phonemes"] == ["ja/a", "ja/s", "zh/a", "zh/s"]

    train("acoustic micro", "data --shared-phonemes", name="shared", steps=1)
    assert stored("shared")["info"]["phonemes"] == ["a", "s"]

    def second(speaker=None, seed=0, **changes):
        return model.infer(score(**changes), speaker, seed=seed, language="zh").wave[2 * 22_050 :].tobytes()

    assert second(spk_mix={"bob": 2}) == second("bob") == second("bob", spk_mix={"ann": 1}) != second("ann")
    mixed = second(spk_mix={"ann": "1 1", "bob": 1}, spk_mix_timestep=1)
    assert mixed == second(spk_mix={"ann": 0.5, "bob": 0.5}) and mixed not in (second("ann"), second("bob"))
    assert second(seed=1) != second(seed=2) and second(ph_seq="ja/s a") != second()
    rendered = [
        model.infer(written(**json.loads(Path(score()).read_text())[0], lang="ja", seed=7), seed=n) for n in (1, 2)
    ]
    assert np.array_equal(rendered[0].wave, rendered[1].wave)
    with pytest.raises(UserError, match="segment 1: the phoneme s may be ja/s or zh/s"):
        model.infer(score())
    with pytest.raises(UserError, match="segment 2: the model has no speaker eve"):
        second(spk_mix={"eve": 1})
