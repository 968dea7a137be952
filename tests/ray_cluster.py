"""A Ray cluster on loopback, for the tests and the benchmark."""

import os
import tempfile
from contextlib import contextmanager, suppress
from functools import partial

import psutil

from whisper_train.support.internals import without_ray_dashboard


def _kill(node):
    """End a node and its workers at once, as a lost machine would."""
    processes = [psutil.Process(each.process.pid) for own in node.all_processes.values() for each in own]
    for process in [*processes, *(child for each in processes for child in each.children(recursive=True))]:
        with suppress(psutil.NoSuchProcess):
            process.kill()


@contextmanager
def two_nodes():
    """The address of a head and a worker node with one core each, and a function that kills the worker node."""
    os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # which means loopback
    os.environ.setdefault("RAY_AUTH_TOKEN", "dummy")  # or Ray would store one in the home folder
    from ray.cluster_utils import Cluster

    own = {"num_cpus": 1, "object_store_memory": 100 << 20}
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, without_ray_dashboard():  # a socket's path must be short
        cluster = Cluster()
        try:
            cluster.add_node(include_dashboard=False, temp_dir=folder, **own)
            yield cluster.address, partial(_kill, cluster.add_node(**own))
        finally:
            cluster.shutdown()
