"""What the notebooks' examples share: synthetic clips, tiny random models and a few steps of training."""

import hashlib
import io
import json
import os
import tarfile
import tempfile
import wave
from contextlib import contextmanager
from itertools import cycle, permutations
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from whisper_train.audio.io import Audio
from whisper_train.codecs.spectra import MelSettings
from whisper_train.contract.protocols import loss_terms
from whisper_train.data.datasets.sources import Sources
from whisper_train.data.loading.loaders import survey
from whisper_train.data.shards.npy import write_npy

RATE, LETTER_SECONDS = 16_000, 0.2
HERTZ, SPEAKERS = {"a": 200, "b": 250, "c": 300}, {"low": 1, "high": 2}
FRAMES = MelSettings(sample_rate=RATE, hop=320)  # ten for each letter


def _clip(text, speaker, rng):
    """The files of a clip in which each letter is a tone, by column."""
    hertz = np.array([HERTZ[letter] * SPEAKERS[speaker] for letter in text], np.float32)
    samples = np.sin(2 * np.pi * hertz.repeat(round(RATE * LETTER_SECONDS)).cumsum() / RATE).astype(np.float32) / 2
    with wave.open(wav := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, RATE, 0, "NONE", ""))
        writer.writeframes((samples * 32767).astype("<i2").tobytes())
    facts = {"text": text, "speaker": speaker, "language": "en", "seconds": len(samples) / RATE}
    arrays = {
        "atoks": rng.integers(1024, size=(4, 15 * len(text))),
        "stoks": np.repeat([list(HERTZ).index(letter) for letter in text], 5),
        "spk_emb": np.eye(192, dtype=np.float32)[SPEAKERS[speaker]],
        "mel": FRAMES.log_mel(Audio(samples, RATE)).numpy(),
        "f0": hertz.repeat(10),
        "durations": np.full(len(text), 10),
    }
    files = {column: {f"{column}.npy": write_npy(array)} for column, array in arrays.items()}
    files["durations"]["phonemes.txt"] = " ".join(text).encode()
    return files | {"audio": {"wav": wav.getvalue(), "txt": text.encode(), "json": json.dumps(facts).encode()}}


def _write_tar(path, clips, column):
    """Write one column of `clips`, and give the file's entry for the manifest."""
    path.parent.mkdir(parents=True)
    with tarfile.open(path, "w") as archive:
        for key, clip in clips.items():
            for extension, data in clip[column].items():
                member = tarfile.TarInfo(f"{key}.{extension}")
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
    return {"size": path.stat().st_size, "sha256": hashlib.sha256(path.read_bytes()).hexdigest()}


@contextmanager
def synthetic_data():
    """A temporary dataset with every column. Its two speakers say the six orders of the letters a, b and c."""
    rng, splits = np.random.default_rng(0), {}
    columns = {"audio": {"kind": "source"}, "atoks": {"kind": "synthetic"}, "spk_emb": {"kind": "synthetic"}}
    columns |= {"stoks": {"kind": "synthetic", "codes": 16}}
    columns |= {column: FRAMES.record("synthetic") for column in ("mel", "f0")} | {
        "durations": FRAMES.record("phonemes")
    }
    with tempfile.TemporaryDirectory() as root, mock.patch.dict(os.environ, WHISPER_TRAIN_CACHE_DIR=f"{root}/cache"):
        for split in ("train", "validation"):
            said = zip(map("".join, permutations(HERTZ)), cycle(SPEAKERS))
            clips = {f"{split}{number}": _clip(text, speaker, rng) for number, (text, speaker) in enumerate(said)}
            files = {column: _write_tar(Path(root, split, column, "000000.tar"), clips, column) for column in columns}
            size = {"samples": len(clips), "seconds": len(clips) * len(HERTZ) * LETTER_SECONDS}
            splits[split] = size | {"shards": [size | {"name": "000000.tar", "files": files}]}
        manifest = {"format": "whisper_train.dataset", "version": 1, "columns": columns, "splits": splits}
        Path(root, "dataset.json").write_text(json.dumps(manifest | {"speakers": list(SPEAKERS)}))
        torch.manual_seed(0)
        yield Sources([root])


@contextmanager
def random_whisper():
    """A temporary folder with a Whisper of random weights, which knows two languages and the letters a, b and c."""
    import transformers as hf

    hf.logging.disable_progress_bar()
    tokenizer = hf.WhisperTokenizer(vocab={token: n for n, token in enumerate([*"Ġabc", "<|endoftext|>"])}, merges=[])
    names = ["<|startoftranscript|>", "<|en|>", "<|de|>", "<|transcribe|>", "<|notimestamps|>"]
    tokenizer.add_tokens(names, special_tokens=True)
    start, english, german, transcribe, unstamped = tokenizer.convert_tokens_to_ids(names)
    marks = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), tokenizer.eos_token_id)
    marks["decoder_start_token_id"] = start
    config = hf.WhisperConfig(vocab_size=unstamped + 1502, d_model=64, begin_suppress_tokens=None, **marks)
    for side in ("encoder", "decoder"):
        config.update({f"{side}_layers": 1, f"{side}_attention_heads": 1, f"{side}_ffn_dim": 64})
    torch.manual_seed(0)
    model = hf.WhisperForConditionalGeneration(config)
    model.generation_config = hf.GenerationConfig(
        is_multilingual=True,
        lang_to_id={"<|en|>": english, "<|de|>": german},
        task_to_id={"transcribe": transcribe},
        no_timestamps_token_id=unstamped,
        **marks,
    )
    with tempfile.TemporaryDirectory() as folder:
        for part in (model, tokenizer, hf.WhisperFeatureExtractor()):
            part.save_pretrained(folder)
        yield folder


@contextmanager
def random_wav2vec():
    """A temporary folder with a wav2vec 2.0 of random weights, two layers deep and 16 wide."""
    import transformers as hf

    hf.logging.disable_progress_bar()
    shape = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    with tempfile.TemporaryDirectory() as folder:
        for part in (hf.Wav2Vec2Model(hf.Wav2Vec2Config(**shape, conv_dim=[8] * 7)), hf.Wav2Vec2FeatureExtractor()):
            part.save_pretrained(folder)
        yield folder


def train_briefly(model, dataset, steps=15, rate=3e-3):
    """The loss at each of a few steps of AdamW, all on one batch of a small `dataset`."""
    rng, samples = np.random.default_rng(0), survey(dataset.sources, dataset.columns, 64)
    batch = dataset.collate([dataset.transform(sample, rng) for sample in samples])
    optimizer, losses = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], rate), []
    for _ in range(steps):
        loss = sum(loss_terms(model.train()(*batch)).values())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def corpus_folder(files):
    """A temporary corpus of `files`, which are texts by name."""
    from whisper_train.corpora.folder import CorpusFolder

    root = tempfile.mkdtemp()
    for name, text in files.items():
        Path(root, name).parent.mkdir(parents=True, exist_ok=True)
        Path(root, name).write_text(text, "utf-8")
    return CorpusFolder(root)


def save_small_mimi(folder):
    """A Mimi with random weights and four codebooks of 64, at the real one's rates."""
    import transformers

    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    widths = {"hidden_size": 16, "upsample_groups": 16, "intermediate_size": 16, "head_dim": 8, "num_filters": 2}
    layers = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    books = {"codebook_size": 64, "codebook_dim": 8, "vector_quantization_hidden_dimension": 8, "num_quantizers": 4}
    model = transformers.MimiModel(transformers.MimiConfig(**widths, **layers, **books))
    for name, values in model.state_dict().items():
        if name.endswith("embed_sum"):  # all of one length, so that even small states choose among them
            values.copy_(torch.nn.functional.normalize(torch.randn_like(values), dim=1))
    model.save_pretrained(folder)
