"""Writes small random models with WhisperSpeech's, SpeechBrain's and Vocos's own code, as a hub cache in `hub/`.

`expected.pt` holds what those packages make of one clip. It is a process of its own, since what the packages import
for other purposes is replaced by mocks.
"""

import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
import transformers as hf

whisper = hf.WhisperModel.from_pretrained(sys.argv[1])
features = hf.WhisperFeatureExtractor()
encodec = hf.EncodecModel(
    hf.EncodecConfig(num_filters=2, hidden_size=8, codebook_dim=8, num_lstm_layers=1, target_bandwidths=[1.5, 3.0])
)
for name in (
    *("torchaudio", "torchaudio.functional", "torchaudio.functional.functional", "encodec", "scipy", "scipy.stats"),
    *("whisper", "whisper.tokenizer", "pylab", "pandas", "hyperpyyaml", "joblib"),
    *("whisperspeech.utils", "whisperspeech.vad_merge"),
):
    sys.modules[name] = MagicMock(__version__="2.13.0")

from speechbrain.lobes.features import Fbank  # noqa: E402
from speechbrain.lobes.models.ECAPA_TDNN import ECAPA_TDNN  # noqa: E402
from vocos.heads import ISTFTHead  # noqa: E402
from vocos.models import VocosBackbone  # noqa: E402
from whisperspeech import s2a_delar_mup_wds_mlang as s2a  # noqa: E402
from whisperspeech import s2a_delar_mup_wds_mlang_cond as conditioned  # noqa: E402
from whisperspeech import t2s_up_wds_mlang_enclm as t2s  # noqa: E402
from whisperspeech import vq_stoks  # noqa: E402

from whisper_train.families.whisperspeech.quantizer_export import write_quantizer  # noqa: E402
from whisper_train.families.whisperspeech.vq_stoks import Bottleneck  # noqa: E402


def store_attr(names):
    """As in the fastcore that WhisperSpeech was written for, whose record of the arguments is a file's config."""
    scope = sys._getframe(1).f_locals
    arguments = {name: scope[name] for name in names.replace(",", " ").split()}
    vars(scope["self"]).update(arguments, __stored_args__=arguments)


s2a.store_attr = conditioned.store_attr = t2s.store_attr = vq_stoks.store_attr = store_attr


def repo(name):
    folder = Path("hub", "models--" + name.replace("/", "--"))
    (folder / "refs").mkdir(parents=True)
    (folder / "refs/main").write_text("0" * 40)
    (folder / "snapshots" / ("0" * 40)).mkdir(parents=True)
    return folder / "snapshots" / ("0" * 40)


def shaken(model):
    """Weights that start at zero or one would hide a mistake."""
    for name, value in model.state_dict().items():
        if any(part in name for part in ("query.weight", "_ln", "norm", "bias")) and value.is_floating_point():
            value += 0.1 * torch.rand_like(value)
    return model.eval()


torch.manual_seed(0)
torch.set_grad_enabled(False)
wave = torch.randn(32_000) * torch.sin(torch.arange(32_000) / 700) / 10
expected = {"wave": wave, "atoks": torch.randint(1024, (4, 20))}

whisper.save_pretrained(repo("openai/whisper-medium"))
quantizer = vq_stoks.RQBottleneckTransformer(
    32, 1, n_head=1, codebook_dim=16, use_cosine_sim=True, downsample=2, whisper_model_name="medium"
)
shaken(quantizer).save_model(repo("collabora/spear-tts-pytorch") / "whisper-vq-stoks-medium-en+pl.model")
other = vq_stoks.RQBottleneckTransformer(
    32, 1, n_head=1, codebook_dim=16, use_cosine_sim=True, downsample=2, whisper_model_name="medium"
)
shaken(other).save_model(repo("WhisperSpeech/WhisperSpeech") / "whisper-vq-stoks-v3-7lang.model")
mel = features(wave.numpy(), sampling_rate=16_000, return_tensors="pt").input_features
expected["stoks"] = quantizer.quantize(whisper.encoder(mel).last_hidden_state)[0, :50]

folder, frozen = repo("collabora/whisperspeech"), {"stoks_codes": 33, "stoks_width": 16}
for name, model in {
    "s2a": s2a._make_model("micro", 4, s2a.Tunables(), spk_width=192, **frozen),
    "t2s": t2s._make_model("micro", t2s.Tunables(), SimpleNamespace(stoks_len=750, ttoks_len=550), **frozen),
}.items():
    model.load_frozen_semantic_embeddings(quantizer)
    shaken(model).save_model(folder / f"{name}.model")

# Its newer models, and what they make of a clip in the way that its pipeline calls them.
stoks, atoks, speaker = torch.randint(32, (9,)), torch.randint(1024, (4, 27)), torch.randn(192)
(clip,) = s2a.pad_samples(stoks_pad_token=32)([{"atoks.npy": atoks.numpy(), "stoks.npy": stoks.numpy()}])
newer = conditioned.SADelARTransformer(depth=2, n_head=1, quantizers=4, spk_width=192, **frozen)
newer.load_frozen_semantic_embeddings(other)
shaken(newer).save_model(folder / "conditioned.model")
logits = newer(
    clip["in_stoks"][None], clip["in_atoks"][None, :, :30], [{"speaker": speaker, "snr": 60, "c50": 60}], noloss=True
)
expected["conditioned"] = (stoks[None], atoks[None], speaker[None]), logits
rateless = t2s._make_model(
    "micro", t2s.Tunables(cps_input=False), SimpleNamespace(stoks_len=750, ttoks_len=550), **frozen
)
shaken(rateless).save_model(folder / "rateless.model")
text, facts = torch.tensor([list(b"Hello!")]), (torch.tensor([3]), torch.tensor([14.0]))
states, places, _ = rateless.run_encoder(torch.nn.functional.pad(text, (1, 543)), *facts)
given = {"xenc": states, "xenc_positions": places, "cps_emb": 0}  # its own forward adds None for the rate, and fails
logits = rateless(
    None, None, None, None, torch.cat([torch.tensor([33]), stoks])[None], None, torch.arange(10), None, **given
)[0]
expected["rateless"] = (text, *facts, stoks[None]), logits

# And what its quantiser makes of one of ours.
torch.manual_seed(1)
ours = Bottleneck(64, seconds=30, codes=16, code_width=8, query_mult=2, decay=0.9).eval()
write_quantizer(ours, "openai/whisper-medium", Path("ours.model"))
theirs, states = vq_stoks.RQBottleneckTransformer.load_model(local_filename="ours.model"), torch.randn(1, 1500, 64)
rebuilt, codes, _ = ours(states, torch.arange(750)[None] < 400)
their_codes = theirs.quantize(states)[0, :400]
expected["exported"] = (codes, rebuilt), (their_codes, theirs.dequantize(their_codes))

ecapa = shaken(ECAPA_TDNN(80, channels=[32, 32, 32, 32, 96], attention_channels=8, se_channels=8))
torch.save(ecapa.state_dict(), repo("speechbrain/spkrec-ecapa-voxceleb") / "embedding_model.ckpt")
bands = Fbank(n_mels=80)(wave[None])
expected["spk_emb"] = ecapa(bands - bands.mean(dim=1, keepdim=True))[0, 0]

for layer in encodec.quantizer.layers:
    layer.codebook.embed.normal_(0, 0.1)
encodec.save_pretrained(repo("facebook/encodec_24khz"))
books = torch.cat([layer.codebook.embed for layer in encodec.quantizer.layers])
vocos = shaken(
    torch.nn.ModuleDict(
        {"backbone": VocosBackbone(8, 16, 32, 2, adanorm_num_embeddings=4), "head": ISTFTHead(16, 1280, 320)}
    )
)
torch.save(
    vocos.state_dict() | {"feature_extractor.codebook_weights": books},
    repo("charactr/vocos-encodec-24khz") / "pytorch_model.bin",
)
vectors = books[expected["atoks"] + 1024 * torch.arange(4)[:, None]].sum(dim=0).T[None]
expected["audio"] = vocos["head"](vocos["backbone"](vectors, bandwidth_id=torch.tensor([1])))[0]
torch.save(expected, "expected.pt")
