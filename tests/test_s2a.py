"""S2A beside the whisperspeech package, and from the demo corpus to a clip."""

import dataclasses
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import torch
from helpers import metric, run

from whisper_train.api import BadSample, load_model
from whisper_train.families.whisperspeech import delay
from whisper_train.families.whisperspeech.s2a_data import check_clip, collate
from whisper_train.optim.groups import parameter_tags
from whisper_train.tasks import s2a

DATASET = SimpleNamespace(info={"semantic_codes": 512, "stoks_under": 512, "speaker_width": 192, "quantizers": 4})


@pytest.fixture
def peer():
    return pytest.importorskip("whisperspeech.s2a_delar_mup_wds_mlang", reason="scripts/setup dev installs it")


def their_model(peer, size, **tunables):
    return peer._make_model(size, 4, peer.Tunables(**tunables), stoks_codes=513, spk_width=192)


@pytest.mark.parametrize(
    ("size", "tunables"),
    [("micro", {}), ("tiny-narrow", {"query_mult": 2, "encoder_depth_ratio": 0.5, "causal_encoder": True})],
)
def test_the_logits_are_whisperspeechs_given_the_same_weights(peer, size, tunables):
    torch.manual_seed(0)
    theirs = their_model(peer, size, **tunables).eval()
    for name, parameter in theirs.named_parameters():
        if "query.weight" in name or "_ln" in name:  # they start at zero and one, which would hide a mistake
            parameter.data += 0.1 * torch.randn_like(parameter)
    ours = s2a.make_model(size, padded_encoder=True, dataset=DATASET, tunables=s2a.Tunables(**tunables)).eval()
    assert not ours.load_state_dict(theirs.state_dict(), strict=False).missing_keys
    rng = np.random.default_rng(0)
    clips = [
        {
            "atoks": rng.integers(1024, size=(4, 3 * n)),
            "stoks": rng.integers(512, size=n),
            "spk_emb": rng.normal(size=192).astype("f"),
        }
        for n in (20, 7)
    ]
    padded = list(
        peer.pad_samples(stoks_pad_token=512)(
            {"atoks.npy": clip["atoks"], "stoks.npy": clip["stoks"]} for clip in clips
        )
    )
    batch = collate(clips, 512)
    with torch.no_grad():
        expected = theirs(*(torch.stack([each[key] for each in padded]) for key in ("in_stoks", "in_atoks")), batch[2])[
            0
        ]
        logits = ours(*batch)[0]
    torch.testing.assert_close(logits, expected[:, :, : logits.shape[2]], atol=1e-4, rtol=0)


@pytest.mark.parametrize("size", s2a.SIZES)
def test_every_size_has_whisperspeechs_shapes_and_rates(peer, size, monkeypatch):
    monkeypatch.setattr(torch.nn.init, "trunc_normal_", lambda *_, **__: None)
    with torch.device("meta"):
        ours, theirs = s2a.make_model(size, dataset=DATASET), their_model(peer, size)
    described = [
        {name: (each.shape, tags[each]) for name, each in model.named_parameters()}
        for model in (ours, theirs)
        for tags in [parameter_tags(model)]
    ]
    assert described[0] == described[1]


def test_the_tunables_have_whisperspeechs_defaults(peer):
    ours = dataclasses.asdict(s2a.Tunables())
    assert not any(ours.pop(f"{part}_dropout") for part in ("token", "frame", "speaker"))
    assert ours.pop("parametrisation") == "mup"
    assert ours.items() <= dataclasses.asdict(peer.Tunables()).items()


def test_cached_generation_equals_uncached():
    torch.manual_seed(0)
    model = s2a.make_model("micro", dataset=DATASET).eval()
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    stoks, speakers = torch.tensor([[3, 9, 4, 100], [7, 8, 512, 512]]), torch.randn(2, 192)
    generated = model.generate(stoks, speakers, temperature=0)
    ranked = model(stoks, generated, speakers)[0][..., : delay.CODES].argmax(dim=-1)
    assert generated.shape == (2, 4, 12) and all(
        torch.equal(ranked[:, q, q : q + 12], generated[:, q]) for q in range(4)
    )


@pytest.mark.parametrize(
    "fault",
    [
        {"atoks": np.full((4, 9), 1024)},
        {"stoks": np.array([1, 2, 512])},
        {"atoks": np.zeros((2, 9), int)},
        {"spk_emb": np.ones(5)},
        {"atoks": np.zeros((4, 900), int)},
    ],
)
def test_a_sample_that_the_model_cannot_take_is_bad(fault):
    good = {"atoks": np.zeros((4, 9), int), "stoks": np.zeros(3, int), "spk_emb": np.ones(192)}
    assert check_clip(good, None, DATASET.info, 0)["atoks"].shape == (4, 9)
    with pytest.raises(BadSample):
        check_clip(good | fault, None, DATASET.info, 0)


def test_the_demo_needs_no_download_and_its_checkpoint_no_dataset():
    env = {"HF_HUB_OFFLINE": "1", "HF_HOME": "empty"}
    words = [
        "--task",
        "s2a --size micro --depth 2",
        "--tunables",
        "--output-mult 1 --causal-encoder",
        "--batch-size",
        4,
        "--max-steps",
        20,
        "--validate-every-n-steps",
        10,
        "--json",
    ]
    done = run(*words, env=env)
    folder = Path(done.json["run"])
    assert done.json["val_loss"] < 6.7 and metric(folder, "metrics/acc_3") and metric(folder, "losses/semantic")
    generated, reference = (
        soundfile.read(folder / f"samples/step-000020-{name}.wav")[0] for name in ("generated", "reference")
    )
    assert (
        len(generated) == len(reference) > 24_000
        and generated.std() > 1e-3
        and "step-000020-generated.wav" in done.err.splitlines()[-1]
    )
    assert len(list(folder.glob("wandb/*/files/media/audio/samples/*.wav"))) >= 3
    sharded = run(
        *words, "--devices", 2, "--strategy", "fsdp", "--activation-checkpointing", "--run-name", "sharded", env=env
    ).json
    assert sharded["val_loss"] == pytest.approx(done.json["val_loss"], abs=0.02)
    shutil.rmtree("cache")
    model = load_model(folder)
    assert set(model.preview((torch.tensor([[1, 2]]), torch.zeros(1, 4, 6).long(), torch.ones(1, 192)))) == {
        "generated",
        "reference",
    }
