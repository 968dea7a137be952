"""Train, resume and infer with each task through the command line, and compare with the same run on the CPU in fp32."""

import array
import json
import math
import re
import shlex
import wave
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from runner import Attempt, Check, Failed, Skipped
from setup_checks import NO_GPU, ONE_THREAD, PROGRAM

PRECISIONS = "bf16-mixed", "16-mixed"
LOSS_TOLERANCE = 0.02  # of the same weights on the same batches, in half precision and in fp32
GRADIENT_TOLERANCE = 0.1  # of the first step's gradient norm
RESUME_TOLERANCE = 0.05  # of the last loss. A GPU adds in no fixed order, and on a CPU the losses must be equal
MOST_LAG = 0.5  # the part of the CPU's fall in val_loss that may be missing at the end
NO_DRAWS = "--tunables '--dropout 0 --time-masks 0 --band-masks 0'"
STEPS, BATCH = {"cuda": 40, "cpu": 4}, {"cuda": 4, "cpu": 2}  # where a CPU lacks bf16, a step in it takes seconds


@dataclass(frozen=True)
class Variant:
    """A task, in a form that takes a path of its own on a GPU."""

    name: str
    task: str
    data: str = "tokens"
    flags: str = ""
    infer: str = "infer {run} clip.flac --device {device}"
    evaluate: str = ""  # its flags
    draws: bool = False  # training draws numbers on the device, so a GPU's first step is not the CPU's


SPEAK = "infer {run} clip.flac --device {device} -o {run}.wav"
SAY = "say hello --t2s {run} --s2a runs/s2a-reference/last.ckpt --device {device} -o {run}.wav"
SING = "infer {run} song.ds --device {device} -o {run}.wav"
FILL = "infer {run} phonemes.ds --device {device}"
FEATURES = "infer {run} clip.flac --device {device} -o {run}.npy"
TOKENISE = "prepare tokens {run}-tokens --extract stoks --semantic {run}"
RANDOM_LOGITS = "--tunables '--parametrisation whisperspeech'"  # at zero, the first loss would prove nothing
S2A = Variant(
    "s2a", "s2a micro --depth 2 --heads 2", flags=RANDOM_LOGITS, infer=SPEAK, evaluate="--recogniser none --limit 8"
)
T2S = Variant("t2s", "t2s micro --depth 2 --heads 2", flags=RANDOM_LOGITS, infer=SAY)
OTHERS = [
    replace(S2A, name="s2a-depth", task=f"{S2A.task} --aligned --pattern depth"),
    Variant("ctc", "ctc micro", flags=NO_DRAWS),
    Variant("transducer", "transducer micro --streaming --units characters", flags=NO_DRAWS),
    Variant("seq2seq", "seq2seq micro --units characters", flags=NO_DRAWS, evaluate="--beam-size 2"),
    Variant("whisper", "whisper whisper", flags="--lr0 1e-3"),
    Variant("vq_stoks", "vq_stoks whisper --codes 16 --window-seconds 10", infer=TOKENISE, draws=True),
    Variant("pretrain-tera", "pretrain tera --size micro", infer=FEATURES),
    Variant("probe-classify", "probe wav2vec --label speaker", flags="--lr0 3e-4"),
    Variant("acoustic", "acoustic micro", "frames", infer=SING, draws=True),
    Variant("acoustic-speech", "acoustic micro --architecture speech", "frames", infer=SING, draws=True),
    Variant("variance", "variance micro", "frames", "--tunables '--dropout 0'", infer=FILL),
    Variant("vocoder", "vocoder micro", "frames", "--tunables '--adversarial-from 4'", infer=SPEAK, draws=True),
    Variant("ctc-gru", "ctc micro --architecture gru", flags=NO_DRAWS),
    Variant("pretrain-apc", "pretrain apc --size micro", infer=FEATURES),
    Variant("probe-ctc", "probe wav2vec --head ctc", draws=True),
    Variant("ctc-wav2vec", "ctc --encoder wav2vec", "tokens --speed 0.1", draws=True),
    Variant("whisper-lora", "whisper whisper --method lora"),
    Variant("pretrain-distil", "pretrain distil --teacher wav2vec", infer=FEATURES),
    Variant("probe-verify", "probe whisper --head verify", flags="--lr0 1e-4", infer=FEATURES),
]


@dataclass(frozen=True)
class Run:
    """One training of a `variant`. Its `label` tells it from the others."""

    variant: Variant
    label: str
    device: str
    precision: str
    steps: int
    batch: int
    flags: str = ""

    @property
    def name(self) -> str:
        return f"{self.variant.name}/{self.label}"

    @property
    def folder(self) -> Path:
        return Path("runs", f"{self.variant.name}-{self.label}")

    @property
    def reference(self) -> "Run":
        return replace(self, label="reference", device="cpu", precision="32-true", flags="")

    def command(self, attempt: Attempt, *words: object) -> Any:
        """The JSON that a command prints. Runs share no cache, or one would read the features that another made."""
        env = (NO_GPU if self.device == "cpu" else ONE_THREAD) | {"WHISPER_TRAIN_CACHE_DIR": f"{self.folder}-cache"}
        return json.loads(attempt.command(*PROGRAM, *words, "--json", env=env))

    def fit(self, attempt: Attempt, folder: Path, *more: object) -> Any:
        words = ["--task", self.variant.task, "--input-dir", self.variant.data]
        words += f"--accelerator {self.device} --devices 1 --precision {self.precision} --workers 1".split()
        words += f"--max-steps {self.steps} --keep-every-n-steps {self.steps // 2} --batch-size {self.batch}".split()
        words += ["--validate-first", "--score-samples", "4", "--log-every-n-steps", "1", "--wandb", "disabled"]
        words += ["--checkpoint-dir", str(folder.parent), "--run-name", folder.name]
        return self.command(attempt, *words, *shlex.split(f"{self.variant.flags} {self.flags}"), *more)


def logged(folder: Path, key: str) -> dict[int, float]:
    """A metric of a run, by step."""
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return {row["step"]: math.nan if row[key] is None else float(row[key]) for row in rows if key in row}


def expect(holds: bool, fault: str) -> None:
    if not holds:
        raise Failed(fault)


def expect_graphs(attempt: Attempt) -> None:
    """A command that cannot record its CUDA graphs only warns, and goes on without them."""
    if found := re.search(r"^warning: (.*CUDA graph.*)", attempt.log, re.MULTILINE):
        raise Failed(found[1])


def differences(attempt: Attempt, pairs: dict[str, tuple[float, float, float]]) -> list[str]:
    """Record each value beside the expected one, and name those that differ by more than their tolerance."""
    faults = []
    for name, (found, expected, tolerance) in pairs.items():
        attempt.figures[name] = {"found": found, "expected": expected, "tolerance": tolerance}
        if not math.isclose(found, expected, rel_tol=tolerance):
            faults.append(f"{name} is {found:.6g} and not {expected:.6g}")
    return faults


def train(run: Run, attempt: Attempt) -> None:
    if run.device == "cpu" and run.precision == "16-mixed":
        raise Skipped("16-mixed needs a GPU")
    run.fit(attempt, run.folder)
    attempt.figures |= {key: list(logged(run.folder, key).values()) for key in ("train_loss", "grad_norm", "val_loss")}
    skipped = attempt.figures["skipped_steps"] = max(logged(run.folder, "skipped_steps").values(), default=0)
    used = json.loads((run.folder / "config.json").read_text())["hardware"]
    expect((used["accelerator"], used["precision"]) == (run.device, run.precision), f"it ran as {used}")
    allowed = run.steps // 2 if run.precision == "16-mixed" else 0  # fp16 finds its loss scale by overflowing
    expect(skipped <= allowed, f"{skipped:g} of {run.steps} steps were skipped")
    losses = logged(run.folder, "val_loss")
    expect(all(map(math.isfinite, losses.values())), "val_loss is not finite")
    expect(losses[run.steps] != losses[0], "training did not change val_loss")


def resume(run: Run, attempt: Attempt) -> None:
    """Take the second half of the steps again, from the checkpoint before it."""
    half, again = run.steps // 2, Path(f"{run.folder}-resumed")
    result = run.fit(attempt, again, "--resume-from", run.folder / f"step-{half}.ckpt")
    expect(result["resumed_from_step"] == half, f"it resumed from step {result['resumed_from_step']}")
    pairs = {}
    for key, step, tolerance in (("train_loss", half + 1, 1e-3), ("val_loss", run.steps, RESUME_TOLERANCE)):
        losses = logged(again, key)[step], logged(run.folder, key)[step]
        pairs[f"{key} at step {step}"] = *losses, tolerance * (run.device != "cpu")
    faults = differences(attempt, pairs)
    expect(not faults, "; ".join(faults))
    expect_graphs(attempt)  # not in `train`, whose failure would keep the other checks from running


def compare(run: Run, attempt: Attempt) -> None:
    """The untrained loss, the first step, the trained weights' loss and the amount learnt, against the CPU's."""
    own, theirs = (logged(each.folder, "val_loss") for each in (run, run.reference))
    flags = f"--device cpu --batch-size {run.batch} {run.variant.evaluate}".split()
    scored = run.reference.command(attempt, "evaluate", run.folder / "last.ckpt", *flags)
    pairs = {
        "the untrained val_loss": (own[0], theirs[0], LOSS_TOLERANCE),
        "the trained weights' val_loss": (own[run.steps], scored["loss"], LOSS_TOLERANCE),
    }
    if run.variant.draws or 1 in logged(run.folder, "skipped_steps"):
        attempt.note = f"the first step is not compared, since it {'is random' if run.variant.draws else 'overflowed'}"
    else:
        for key, tolerance in (("train_loss", LOSS_TOLERANCE), ("grad_norm", GRADIENT_TOLERANCE)):
            pairs[f"the first {key}"] = logged(run.folder, key)[1], logged(run.reference.folder, key)[1], tolerance
    faults = differences(attempt, pairs)
    last, goal = own[run.steps], theirs[run.steps]
    most = goal + max(MOST_LAG * (theirs[0] - goal), LOSS_TOLERANCE * goal)
    attempt.figures["the last val_loss"] = {"found": last, "on the CPU": goal, "at most": most}
    faults += [f"training reached a val_loss of {last:.6g}, and on the CPU {goal:.6g}"] * (last > most)
    expect(not faults, "; ".join(faults))


def infer(run: Run, attempt: Attempt) -> None:
    words = run.variant.infer.format(run=run.folder, device=run.device).split()
    words = [f"{word}/last.ckpt" if word == str(run.folder) else word for word in words]
    attempt.figures["result"] = json.dumps(run.command(attempt, *words))[:300]
    if words[-1].endswith(".wav"):
        with wave.open(words[-1]) as file:
            samples = array.array("h", file.readframes(file.getnframes()))
        expect(len(set(samples)) > 1, "the audio is silent")
    elif words[-1].endswith(".npy"):
        import numpy as np  # here, so that the `machine` check can report a Python that lacks it

        features = np.load(words[-1])
        expect(bool(features.size and np.isfinite(features).all()), "the features are empty or not finite")
    expect_graphs(attempt)


def checks_of(run: Run) -> list[Check]:
    trained, reference = f"{run.name}/train", f"{run.reference.name}/train"
    data, is_compiled = ["inputs", f"data/{run.variant.data.split()[0]}"], "--torch-compile" in run.flags
    seconds = 540 if is_compiled else 240
    checks = [
        Check(trained, partial(train, run), data, seconds),
        Check(reference, partial(train, run.reference), data),
        Check(f"{run.name}/compare", partial(compare, run), [trained, reference]),
        Check(f"{run.name}/resume", partial(resume, run), [trained], seconds),
    ]
    voice = ["s2a/reference/train"] * (run.variant is T2S)
    return checks + [Check(f"{run.name}/infer", partial(infer, run), [trained, *voice])] * (not is_compiled)


def runs_of(variants: list[Variant], device: str, suffix: str = "", flags: str = "") -> list[Run]:
    size = STEPS[device], BATCH[device]
    return [Run(each, kind + suffix, device, kind, *size, flags) for kind in PRECISIONS for each in variants]


def eager(device: str) -> list[Check]:
    """All of bf16 comes before fp16."""
    runs = runs_of([S2A, T2S], device, flags="--packing on") + runs_of(OTHERS, device)
    runs += runs_of([S2A, T2S], device, "-unpacked", "--packing off")
    return [check for run in sorted(runs, key=lambda run: PRECISIONS.index(run.precision)) for check in checks_of(run)]


def compiled(device: str) -> list[Check]:
    runs = runs_of([S2A, T2S], device, "-compiled", "--packing on --torch-compile")
    return [check for run in runs for check in checks_of(run)]
