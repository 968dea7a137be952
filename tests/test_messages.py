"""Services, limits, progress, and remedies that work."""

import ast
import gzip
import html
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import threading
import tomllib
from contextlib import contextmanager, nullcontext
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from corpus_helpers import corpus, json_lines, put, sound, tones
from helpers import ROOT, metric, refused, run, toy
from test_guard import RUNS
from test_stored_runs import unpack

from whisper_train import api
from whisper_train.audio.io import decode, encode, joined
from whisper_train.cli.main import main
from whisper_train.codecs import speaker
from whisper_train.families.voice.ds import read_segments
from whisper_train.families.whisper.transcriber import hub_name
from whisper_train.support import console
from whisper_train.support.errors import UserError
from whisper_train.support.parser import Parser
from whisper_train.workflows.request import read_config_file

BIN = Path(sys.executable).parent


@contextmanager
def serving(answer):
    """A server on loopback. `answer` is given a request's path, headers and body, and returns a status and JSON."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, reply = answer(self.path, self.headers, gzip.decompress(body) if body[:2] == b"\x1f\x8b" else body)
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        do_GET = do_PUT = do_POST

        def log_message(self, *_): ...

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_key_that_wandb_login_has_stored_takes_a_run_online(data, monkeypatch):
    streamed = []

    def answer(path, headers, body):
        if "file_stream" in path:
            streamed.append(body.decode())
            return 200, {"exitcode": None, "limits": {}}
        project = {"id": "p", "name": "project", "entity": {"id": "e", "name": "ann"}}
        bucket = {"id": "b", "name": "run", "displayName": "run", "config": "{}", "project": project}
        viewer = {"id": "u", "entity": "ann", "username": "ann", "flags": "{}", "teams": {"edges": []}}
        files = {"runID": "run", "uploadHeaders": [], "files": []}
        known = {"viewer": viewer, "upsertBucket": {"bucket": bucket, "inserted": True}, "createRunFiles": files}
        return 200, {"data": {name: value for name, value in known.items() if name.encode() in body}}

    monkeypatch.delenv("WANDB_MODE")
    with serving(answer) as address:
        env = {
            "WANDB_BASE_URL": address,
            "NETRC": os.path.abspath("netrc"),
            "WANDB_CONFIG_DIR": os.path.abspath("config"),
        }
        said = run(*toy(data, "--wandb", "online", steps=1, name="before"), env=env).err
        login = shlex.split(re.search("Log in with: (.*)", said)[1])
        run(*login[1:], "a" * 40, program=[BIN / login[0]], env=env)
        said = run(*toy(data, "--wandb", "auto", steps=2), env=env).err
    assert re.search(rf"W&B +{address}/ann/", said) and "train_loss" in "".join(streamed), said


@pytest.mark.parametrize("status", [401, 503])
def test_a_run_that_wandbs_server_does_not_take_is_logged_offline(data, monkeypatch, status):
    monkeypatch.delenv("WANDB_MODE")
    with serving(lambda *_: (status, {})) as address:
        env = {"WANDB_BASE_URL": address, "WANDB_API_KEY": "a" * 40, "WHISPER_TRAIN_TIMEOUT_SECONDS": "2"}
        said = run(*toy(data, "--wandb", "auto", steps=2), env=env | {"NETRC": "none"}).err
    assert said.count("W&B failed") == 1 and "wandb sync" in said, said
    assert b"train_loss" in next(Path("checkpoints/run").glob("wandb/offline-run-*/*.wandb")).read_bytes()


def test_the_remedy_for_a_failed_push_keeps_the_model_private_and_the_card_has_no_paths(data):
    created, name = [], "<img src=x>"

    def answer(path, headers, body):
        created.append(json.loads(body or "{}"))
        return 401, {"error": "log in"}

    run(*toy(data, steps=1))
    with serving(answer) as address:
        env = {"HF_ENDPOINT": address, "HF_HOME": "empty", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_XET": "1"}
        env |= {"HF_TOKEN": "dummy", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
        remedy = refused("export", "checkpoints/run", name, "--push", "me/model", env=env, code=1).rpartition("then: ")[
            2
        ]
        subprocess.run([BIN / "hf", *shlex.split(remedy)[1:]], env=os.environ | env, capture_output=True, timeout=120)
    asked = [each for each in created if each.get("name") == "model"]
    assert len(asked) == 2 and all(each.get("private") or each.get("visibility") == "private" for each in asked)
    card = Path(name, "README.md").read_text()
    assert (
        "--task toy.py --input-dir data" in card and "# &lt;img" in card and "/" not in card.partition("## Scores")[0]
    )


@pytest.mark.skipif("config.getoption('--s3') == 'seaweedfs'", reason="it ignores an object's ACL")
def test_a_public_bucket_needs_no_credentials_and_a_private_one_says_what_to_set(bucket, data, monkeypatch):
    url, client = bucket
    client.put(str(data / "train-1.tar"), f"{url}/open.tar", ACL="public-read")
    client.put(str(data / "train-1.tar"), f"{url}/closed.tar")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    env = {"AWS_SHARED_CREDENTIALS_FILE": "none", "AWS_CONFIG_FILE": "none"}
    assert len(run("show", f"{url}/open.tar", "--json", env=env).json) == 3
    assert "Set AWS_ACCESS_KEY_ID" in refused("show", f"{url}/closed.tar", env=env)


def test_models_are_found_by_their_usual_names_and_an_ecapa_on_other_features_is_refused():
    assert hub_name("turbo") == hub_name("large-v3-turbo") == "openai/whisper-large-v3-turbo"
    put("ecapa/embedding_model.ckpt", b"")
    put("ecapa/hyperparams.yaml", "n_mel_channels: 80\nuse_tacotron2_mel_spec: True\nf: !name:x.mel_spectogram\n")
    for model in ("ecapa", "speechbrain/spkrec-ecapa-voxceleb-mel-spec"):
        with pytest.raises(UserError, match="takes other features"):
            speaker.pretrained(model)


def test_a_mixed_cut_and_a_score_of_notes_get_their_true_cause():
    put("cuts.jsonl", json_lines([{"id": "a", "tracks": [], "type": "MixedCut"}]))
    with pytest.raises(UserError, match="whose sound no file holds"):
        corpus()
    put("song.ds", json.dumps([{"ph_seq": "l a", "note_seq": "C4", "note_dur": "1"}]))
    with pytest.raises(UserError, match="has no ph_dur, f0_seq, f0_timestep: it is a score of notes"):
        read_segments("song.ds")


@pytest.mark.parametrize("depth", [300, 5000])
def test_deep_nesting_is_refused_everywhere(depth):
    deep = "[" * depth + "]" * depth
    put("a.wav", b"")
    for name, text, reader in (
        ("c.json", f'{{"seed": {deep}}}', read_config_file),
        ("c.toml", f"seed = {deep}", read_config_file),
        ("c.yaml", f"seed: {deep}", read_config_file),
        ("song.ds", deep, read_segments),
        ("metadata.jsonl", f'{{"file": "a.wav", "extra": {deep}}}', corpus),
    ):
        put(name, text)
        with pytest.raises(UserError, match="nested more than 100 levels"):
            reader(name)


def test_long_work_shows_progress_and_a_fresh_mean_loss(data, monkeypatch, capsys):
    unpack("runs-0.1", RUNS["ctc"])
    clips = sorted((ROOT / "whisper_train/demo").glob("cori/*"))[:14]
    put("in/long.wav", encode(joined([decode(clip.read_bytes()) for clip in clips], pause_seconds=1), "WAV"))
    monkeypatch.setattr(console, "LINE_EVERY_SECONDS", 0)
    monkeypatch.setattr(console, "heartbeat", nullcontext)
    assert main(["infer", RUNS["ctc"], "in/long.wav"]) == 0
    heard = capsys.readouterr()
    assert "finding the pauses" in heard.err and re.search(r"piece \d+/\d+, ", heard.err) and heard.out.count("\n") == 1
    assert main(["prepare", "in", "long", "--extract", "none"]) == 0
    assert "finding the pauses" in capsys.readouterr().err
    script = "import sys; from whisper_train.cli.main import main, console; console.LINE_EVERY_SECONDS = 0\n"
    script += "import contextlib; console.heartbeat = contextlib.nullcontext; main(sys.argv[1:])"
    said = run("-c", script, *toy(data, "--log-every-n-steps", 10, steps=9), program=[sys.executable]).err
    shown = {int(step): float(loss) for step, loss in re.findall(r"step (\d+)/9, .* mean loss ([\d.]+)\n", said)}
    run(*toy(data, steps=9, name="logged"))
    losses = list(metric("checkpoints/logged", "train_loss").values())
    assert shown == pytest.approx({step: sum(losses[:step]) / step for step in range(1, 10)}, abs=1e-3)
    assert re.search(r"validating \d+/23", said)


def test_one_bad_file_among_many_does_not_stop_infer():
    unpack("runs-0.1", RUNS["ctc"])
    for name, data in {"a.wav": sound(tones(300)), "empty.wav": b"", "c.wav": sound(tones(400))}.items():
        put(name, data)
    done = run("infer", RUNS["ctc"], "a.wav", "empty.wav", "c.wav", "-o", "out.json", "--json", code=1)
    assert [each["output"] is None for each in done.json] == [
        False,
        True,
        False,
    ] and "empty.wav cannot be read" in done.err
    assert json.loads(Path("out.json").read_text()) == done.json and "is empty" in refused(
        "infer", RUNS["ctc"], "empty.wav"
    )


def test_terminal_escapes_are_shown_as_text():
    evil = "\x1b]0;x\x07\x9b2J"
    for name in ("a", evil):
        put(f"in/{name}.wav", sound(tones(300 + len(name))))
    put(
        "in/metadata.jsonl",
        json_lines({"file": f"{name}.wav", "text": evil, "speaker": evil} for name in ("a", evil, evil * 2)),
    )
    texts = [
        run("prepare", "in", "data", "--extract", "none").text,
        run("show", "data").text,
        run("check", "data").text,
    ]
    for text in [*texts, refused("show", evil)]:
        assert "\\x1b]0;x\\x07\\x9b2J" in text and not set(text) & set("\x1b\x07\x9b")


def test_the_weights_of_step_0_are_named_and_warned_of(data):
    run(*toy(data, "--validate-first", "--lr0", 1000, steps=2))
    for words in (["evaluate", "checkpoints/run"], ["export", "checkpoints/run", "out"]):
        done = run(*words)
        assert "step 0" in done.out and "from before any training" in done.err
    done = run("export", "checkpoints/run/last.ckpt", "last")
    assert "from the weights of step 2" in done.out and "before any training" not in done.err


def test_a_report_has_the_settings_in_effect_and_a_smoothed_curve_on_labelled_axes(data):
    run(*toy(data, "--batch-seconds", 4, steps=12))
    page = Path("checkpoints/run/report.html").read_text().partition("<script>")[0]
    assert "<td>--batch-seconds</td>" in page and "<td>--lr0</td>" in page and "--batch-size" not in page
    title, (raw, mean), layout = json.loads(html.unescape(re.search('data-figure="(.*?)"', page)[1]))
    assert (title, layout["xaxis"]["title"]["text"], layout["yaxis"]["title"]["text"]) == (
        "train_loss",
        "step",
        "train_loss",
    )
    assert raw["opacity"] < 1 and mean["y"][5] == pytest.approx(sum(raw["y"][3:8]) / 5, rel=1e-3)
    flags = (ROOT / "docs/flags.md").read_text()
    assert "optimizer = muon" in flags.partition("The task `acoustic`")[2] and "epochs = 30" in flags


def test_prepare_gives_the_cause_and_cost_of_mel_the_task_asked_for_and_true_sizes(monkeypatch):
    for number in range(4):
        put(f"in/{number}.wav", sound(torch.randn(60_000).numpy() / 9))
        put(f"in/{number}.txt", "a")
    said = run("prepare", "in", "ctc", "--for", "ctc").out
    assert "Next: python -m whisper_train --task 'ctc --size micro' --input-dir ctc" in said
    said = run(
        "prepare", "in", "tokens", "--extract", "atoks", "--plan-only", env={"HF_HUB_OFFLINE": "1", "HF_HOME": "empty"}
    ).err
    assert re.search(r"taking mel, since .* cannot be loaded: \w", said) and "Griffin-Lim" in said
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=300_000))
    with pytest.raises(UserError, match=r"has 300 kB free, and needs about 4\d\d kB"):
        api.prepare("in", "data", extract="none")


def texts_in_the_source():
    """Every string of the package that is not a docstring, with `X` for each value that is put into it."""
    for path in (ROOT / "whisper_train").rglob("[!_]*.py"):
        tree = ast.parse(path.read_text().replace("{PROGRAM}", "python -m whisper_train"))
        inner = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
        inner |= {id(part) for node in ast.walk(tree) if isinstance(node, ast.JoinedStr) for part in node.values}
        for node in (node for node in ast.walk(tree) if id(node) not in inner):
            if isinstance(node, ast.JoinedStr):
                counts = [
                    len(getattr((getattr(part.value, "args", None) or [0])[0], "elts", "X")) for part in node.values
                ]
                parts = zip(node.values, counts, strict=True)
                yield "".join(part.value if isinstance(part, ast.Constant) else " ".join("X" * n) for part, n in parts)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                yield node.value


class Parsed(Exception):
    pass


def test_every_command_that_a_message_gives_is_parsed_by_its_program(monkeypatch):
    pattern = r"(?:: |`)((?:python -m whisper_train|pip install|hf|wandb|tar|lhotse|ffmpeg|sox) [^`\n]*)"
    commands = {each.rstrip(".") for text in texts_in_the_source() for each in re.findall(pattern, text)}
    assert len(commands) > 15

    def stop_after(method):
        def parse(parser, words, *rest):
            result = method(parser, words, *rest)
            assert method is read or all(word in ("DATA", "X") for word in result[1]) or rest
            if not rest:
                raise Parsed
            return result

        return parse

    read = Parser.read
    for name in ("read", "parse_known_args"):
        monkeypatch.setattr(Parser, name, stop_after(getattr(Parser, name)))
    put("FOLDER/a", "")
    for program, *words in map(shlex.split, sorted(commands)):
        if program == "python":
            if set(words[2:]) != {"X"}:  # those are built whole, and the other tests run them
                with pytest.raises(Parsed):
                    main(
                        [word for word in words[2:] if word != "X" or "--max-steps" not in words]
                        + ["1"] * ("--max-steps" in words)
                    )
        elif program == "tar":
            subprocess.run(["tar", *words], check=sys.platform == "linux")
        elif program == "ffmpeg":
            if shutil.which("ffmpeg"):
                clip = next((ROOT / "whisper_train/demo/john").iterdir())
                words = [clip if word == "FILE" else word for word in words[: words.index("|")]]
                assert len(subprocess.check_output([program, *words])) > 16_000
        elif program == "wandb":
            from wandb.cli.cli import cli

            cli.commands[words[0]].make_context(words[0], [word.replace("X", "FOLDER") for word in words[1:]])
        elif program == "hf":
            run(*words, "--help", program=[BIN / "hf"], env={"HF_HUB_DISABLE_UPDATE_CHECK": "1", "HF_HUB_OFFLINE": "1"})
        else:
            assert program == "pip"
            run("-m", "pip", *words, "--help", program=[sys.executable])


def test_every_flag_and_extra_that_a_message_names_exists():
    known = set(re.findall(r"--[a-z][\w-]*", (ROOT / "docs/flags.md").read_text()))
    others = {"--private", "--sort", "--dereference", "--hard-dereference", "--no-deps"}  # of the programs above
    sentences = [text for text in texts_in_the_source() if " " in text]
    named = {flag for text in sentences for flag in re.findall(r"(?<![\w-])--[a-z][a-z\d-]+[a-z\d](?![\w-])", text)}
    assert {flag.replace("--no-", "--") for flag in named - known - others} <= known
    source = "".join(path.read_text() for path in (ROOT / "whisper_train").rglob("*.py"))
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert {"hub", "corpora"} <= set(re.findall(r'require\([^,()]+, "(\w+)"', source)) <= set(extras)
