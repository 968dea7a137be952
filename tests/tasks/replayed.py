"""`t2s` on the stand-ins for flash attention and CUDA graphs, which give way to validation. It notes each replay."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))
import fake_graphs

from whisper_train.tasks import t2s as task
from whisper_train.train import packer

packer.SURVEY_STEPS = 2  # so there are few shapes, and later batches need more passes
load_datasets, Tunables = task.load_datasets, task.Tunables
blocks = fake_graphs.flash_attention(), fake_graphs.cuda_graphs(crowded=True)
recorded, replay = [block.__enter__() for block in blocks][1], fake_graphs.Graph.replay


def noted(graph):
    with open("replays.log", "a") as file:
        print(recorded.index(graph), file=file)
    replay(graph)


def make_model(dataset=None, tunables=None):
    return task.make_model("micro", depth=2, heads=1, dataset=dataset, tunables=tunables)


fake_graphs.Graph.replay = noted
