"""Are activations of one scale at every width? That is what lets a learning rate carry over from a small model.

    python scripts/benchmarks/coordinate_check.py

Each model takes a few AdamW steps at its default peak rate, on one batch of random tokens. Only the width differs.
The table has the root mean square of each part's output, and the ratio of the largest to the smallest. A part that is
zero at every width has the ratio 1. The second half has WhisperSpeech's parametrisation.
"""

from itertools import product

import torch

from whisper_train.contract.protocols import loss_terms
from whisper_train.optim.groups import make_groups
from whisper_train.tasks import s2a, t2s

HEADS = {"micro": 3, "tiny": 6, "base": 8}
STEPS, SEEDS = (0, 1, 5), 3


def scales(task, heads: int, seed: int, parametrisation: str) -> dict[tuple[str, int], float]:
    torch.manual_seed(seed)
    stoks, tunables = torch.randint(512, (4, 20)), task.Tunables(parametrisation=parametrisation)
    batch = (
        (stoks, torch.randint(1024, (4, 4, 60)), torch.randn(4, 192))
        if task is s2a
        else (torch.randint(1, 256, (4, 12)), torch.zeros(4).long(), torch.full((4,), 15.0), stoks)
    )
    model = task.make_model("tiny", heads=heads, tunables=tunables).eval()  # training gives no logits on a CPU
    seen, found = {}, {}
    last = model.decoder.layers[-1]
    for name, part in {
        "encoder": model.encoder[-1],
        "attention": last.attn,
        "feed-forward": last.mlp,
        "decoder": last,
    }.items():
        part.register_forward_hook(lambda _, __, output, name=name: seen.update({name: output}))
    optimizer = torch.optim.AdamW(make_groups(model, tunables.lr0, tunables.weight_decay), betas=(0.9, 0.95))
    for step in range(max(STEPS) + 1):
        output = model(*batch)
        found |= {
            (name, step): each.detach().square().mean().sqrt().item()
            for name, each in (seen | {"logits": output[0]}).items()
        }
        optimizer.zero_grad()
        sum(loss_terms(output).values()).backward()
        optimizer.step()
    return found


for parametrisation, task in product(("mup", "whisperspeech"), (s2a, t2s)):
    title, largest = f"{task.__name__.rpartition('.')[2]} with {parametrisation}", 1.0
    print(f"{title}\n{'step':>19}", *(f"{name:>8}" for name in [*HEADS, "ratio"]))
    runs = [[scales(task, heads, seed, parametrisation) for seed in range(SEEDS)] for heads in HEADS.values()]
    for name, step in sorted(key for key in runs[0][0] if key[1] in STEPS):
        means = [sum(run[name, step] for run in own) / SEEDS for own in runs]
        largest = max(largest, ratio := max(means) / min(means) if any(means) else 1.0)
        print(f"{name:<14}{step:>5}", *(f"{each:>8.3g}" for each in [*means, ratio]))
    print(f"{title}: the largest ratio is {largest:.2f}\n", flush=True)
