"""Write the checks' inputs into the working folder: stand-ins for the hub's models, and a corpus with timed phonemes.

The models are of the real classes, small and random. The phonemes are a clip's letters, all equally long.
"""

import csv
import json
import shutil
import sys
from pathlib import Path

import soundfile
import torch
import transformers as hf
from places import PACK, ROOT

sys.path.append(str(ROOT / "scripts/dev"))
from store_runs import write_whisper


def write_wav2vec(folder: str) -> None:
    """Its heads are as wide as a real one's. It has no dropout, which a GPU would draw differently from a CPU."""
    sizes = {"hidden_size": 128, "num_attention_heads": 2, "num_hidden_layers": 3, "intermediate_size": 128}
    dropouts = {f"{name}_dropout": 0.0 for name in ("hidden", "activation", "attention")}
    torch.manual_seed(0)
    hf.Wav2Vec2Model(
        hf.Wav2Vec2Config(**sizes, **dropouts, conv_dim=[16] * 7, num_conv_pos_embeddings=16)
    ).save_pretrained(folder)
    hf.Wav2Vec2FeatureExtractor().save_pretrained(folder)


def write_timed_corpus(folder: Path, clips: list[dict[str, str]]) -> None:
    (folder / "wavs").mkdir(parents=True)
    rows = ["name,ph_seq,ph_dur"]
    for clip in clips:
        copy = (folder / "wavs" / clip["file_name"]).with_suffix(".wav")
        soundfile.write(copy, *soundfile.read(PACK / "clips" / clip["file_name"]))
        letters = list(filter(str.isalpha, clip["transcription"]))
        seconds = [f"{soundfile.info(copy).duration / len(letters):.4f}"] * len(letters)
        rows.append(f"{copy.stem},{' '.join(letters)},{' '.join(seconds)}")
    (folder / "transcriptions.csv").write_text("\n".join(rows) + "\n")


def main() -> None:
    with open(PACK / "clips/metadata.csv", newline="") as file:
        clips = list(csv.DictReader(file))
    hf.logging.disable_progress_bar()
    write_whisper("whisper")
    write_wav2vec("wav2vec")
    write_timed_corpus(Path("timed"), clips[::2])
    shutil.copy(PACK / "clips" / clips[0]["file_name"], "clip.flac")
    notes = {"ph_seq": "t e a", "ph_dur": "0.1 0.3 0.4", "f0_seq": "200 220 240", "f0_timestep": "0.4"}
    Path("song.ds").write_text(json.dumps([notes]))
    Path("phonemes.ds").write_text(json.dumps([{"ph_seq": notes["ph_seq"]}]))


if __name__ == "__main__":
    main()
