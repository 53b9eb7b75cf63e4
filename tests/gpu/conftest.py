"""The CPU suite's checks on CUDA and NCCL, in plain processes, so that Ray need not be installed.

A layout with more ranks than there are GPUs is skipped. NEMO_RL_MOE_TEST_GPU_ON_CPU=N tries this folder's own
machinery on N CPU ranks.
"""

import multiprocessing
import os
import uuid
from multiprocessing.connection import wait

import pytest
import torch

from nemo_rl_moe.cluster.host import Failure, Host
from nemo_rl_moe.errors import RunError
from nemo_rl_moe.worker import Seat
from tests.rig import Rig


def serve(connection):
    host = Host()
    while True:
        connection.send(host.call(*connection.recv()))


class Processes:
    def __init__(self, folder):
        self.folder, self.hosts, self.ranks = folder, [], 0

    def start(self, spec, _heed_memory=None):
        self.call("close", [()] * self.ranks)
        self.ranks = spec.layout.ranks
        while len(self.hosts) < self.ranks:
            ours, theirs = multiprocessing.Pipe()
            self.hosts.append((multiprocessing.get_context("spawn").Process(target=serve, args=(theirs,)), ours))
            self.hosts[-1][0].start()
        store = self.folder / uuid.uuid4().hex
        self.call("build", [(spec, Seat(rank, store, threads=1, gpu=rank)) for rank in range(self.ranks)])
        return self

    def call(self, method, arguments, _listen=None):
        connections, results = [connection for _, connection in self.hosts[: self.ranks]], {}
        for connection, own in zip(connections, arguments, strict=True):
            connection.send((method, *own))
        while len(results) < len(connections):
            for connection in wait([connection for connection in connections if connection not in results]):
                result = results[connection] = connection.recv()
                if isinstance(result, Failure):
                    self.close()
                    raise RunError(result.trace)
        return [results[connection] for connection in connections]

    def close(self):
        for process, _ in self.hosts:
            process.kill()
            process.join()
        self.hosts, self.ranks = [], 0


@pytest.fixture(scope="package")
def rig(tmp_path_factory):
    on_cpu = int(os.environ.get("NEMO_RL_MOE_TEST_GPU_ON_CPU", 0))
    if not on_cpu and not torch.cuda.is_available():
        pytest.skip("needs CUDA")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    processes = Processes(tmp_path_factory.mktemp("stores"))
    yield Rig(processes, "cpu" if on_cpu else "cuda", on_cpu or torch.cuda.device_count())
    processes.close()
