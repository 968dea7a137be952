"""Is the best learning rate of a narrow `s2a` also the best for a wide one?

    python scripts/benchmarks/rate_transfer.py [--data DATA] [--parametrisation mup] [--steps 300]

Models of four layers, 192 and 512 wide, train at five rates, a factor of 2 apart around the default. All other tunables
are the defaults. The data is by default the demo corpus. The table has each run's last validation loss.
"""

import argparse
import json
import tempfile

from measuring import PROGRAM, output

HEADS, RATES = (3, 8), [3e-3 * 2.0**power for power in range(-2, 3)]

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--data")
parser.add_argument("--parametrisation", default="mup")
parser.add_argument("--steps", type=int, default=300)
arguments = parser.parse_args()
flags = ["--max-steps", arguments.steps, "--batch-size", 4, "--workers", 0, "--wandb", "disabled", "--json"]
flags += ["--input-dir", arguments.data] if arguments.data else []

print("width", *(f"{rate:>8g}" for rate in RATES), "    best")
for heads in HEADS:
    losses = {}
    for rate in RATES:
        task = ["--task", f"s2a --size micro --depth 2 --heads {heads}"]
        task += ["--tunables", f"--lr0 {rate} --parametrisation {arguments.parametrisation}"]
        with tempfile.TemporaryDirectory() as folder:
            losses[rate] = json.loads(output(*PROGRAM, *task, *flags, "--checkpoint-dir", folder))["val_loss"]
    print(
        f"{64 * heads:>5}",
        *(f"{loss:8.3f}" for loss in losses.values()),
        f"{min(losses, key=losses.get):8g}",
        flush=True,
    )
