"""The manual's commands, as they are printed, with small models and a step or two."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, demo_corpus, run, write_tar
from test_acoustic import singer

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
ELSEWHERE = ("collabora/", "cv-corpus", "audiobook.mp3", "RUN")  # these need the hub or a corpus, and have other tests
VOICE = "anna"  # test_voice.py gives the commands that name it


def commands(page):
    for block in re.findall(r"```sh\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
        for line in block.replace("\\\n", "").splitlines():
            words = shlex.split(re.sub(r"^scripts/run\b", "python -m whisper_train", line), comments=True)
            if words[:3] == ["python", "-m", "whisper_train"] and words[3:] and not any(map(line.count, ELSEWHERE)):
                yield words[3:]


def follow(page, whisper=None, **replaced):
    """Run the page's commands in order. `replaced` gives the flags another value, or with None takes them out."""
    for words in (each for each in commands(page) if VOICE not in each):
        for name, value in replaced.items():
            if (flag := f"--{name}") in words:
                place = words.index(flag)
                words[place : place + 2] = [] if value is None else [flag, value]
        if "--task" in words:
            place = words.index("--task") + 1
            task = words[place].split()[0]
            size = whisper if task in ("whisper", "vq_stoks") else "micro"
            words[place] = re.sub(r"(--size |(?<=s2a ))\w+", f"--size {size}", words[place])
            words[place] += {"pretrain": " --size micro"}.get(task, "")
            words += ["--max-steps", 1, "--workers", 0, "--wandb", "disabled"]
        elif words[0] == "prepare" and not {"--for", "--like", "--semantic"} & set(words):
            words += ["--codec", "mel", "--semantic", "mel", "--semantic-codes", 16]
        run(*words)


def test_the_pages_on_speech_training_and_sharing(small_whisper):
    demo_corpus("my-recordings", count=12, step=25), demo_corpus("my-voice", first=7, count=6)
    for page in ("README.md", "docs/prepare.md", "docs/data.md", "docs/speech.md", "docs/clusters.md"):
        follow(page, small_whisper)
    assert Path("hello.wav").stat().st_size > 1000
    for name in ("s2a-1a2b3c4d", "a", "b"):
        shutil.copytree("checkpoints/s2a", f"checkpoints/{name}")
    follow("docs/training.md")
    follow("docs/sharing.md", trials=1, average=1, push=None)
    assert Path("my-model/model.safetensors").exists() and Path("report.html").exists()


def test_the_walk_throughs(small_whisper):
    clips = sorted(demo_corpus("my-recordings", count=9).glob("*/*"))
    shutil.copy(clips[0], "clip.wav")
    for split, own in (("train", clips[2:]), ("validation", clips[:2])):
        files = [{"opus": clip.read_bytes(), "txt": clip.stem, "json": {"speaker": "theo"}} for clip in own]
        members = [(f"{split}{n}.{name}", value) for n, each in enumerate(files) for name, value in each.items()]
        write_tar(f"shards/{split}-0.tar", members)
    Path("who.py").write_text(re.search(r"```python\n(.*?)```", (ROOT / "docs/start-own-task.md").read_text(), re.S)[1])
    for page in ("shards", "whisper", "own-task"):
        follow(f"docs/start-{page}.md", small_whisper)
    assert all(list(Path("checkpoints", name).glob("evaluation-*.jsonl")) for name in ("digits", "mine", "who"))
    assert Path("my-whisper/model.safetensors").exists()


def test_the_page_on_recognition(small_whisper):
    shutil.copy(next(demo_corpus("my-recordings", count=3).glob("*/*")), "interview.m4a")
    follow("docs/recognition.md", small_whisper)
    assert list(Path("checkpoints/sv").glob("evaluation-*.jsonl"))


def test_the_page_on_encoders():
    run("prepare", demo_corpus("unlabelled", count=12, step=25), "labelled", "--for", "probe")
    follow("docs/encoders.md")
    assert list(Path("checkpoints/who").glob("evaluation-*.jsonl"))


def test_the_page_on_the_acoustic_model():
    singer("my-singer", [f"{name},s a,0.3 0.6" for name in "abcd"])
    notes = {
        "ph_seq": "s a",
        "ph_dur": "0.2 0.4",
    }
    Path("song.ds").write_text(json.dumps([notes]))
    follow("docs/acoustic.md")
    assert Path("song.wav").stat().st_size > 1000


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / (target or page.name)
        assert file.exists(), target
        titles = re.findall(r"^#+ (.*)", file.read_text().lower(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles], anchor
