"""Real ranks for tests: processes that talk through gloo over the loopback interface.

They are forked from a server that has imported everything once, so starting them is quick.
"""

import multiprocessing
import os
import tempfile
import time
import traceback
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.distributed.models"])


def _serve(rank, size, folder, pipe):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    os.environ["LOCAL_WORLD_SIZE"] = str(size)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if os.uname().sysname == "Darwin" else "lo"
    torch.set_num_threads(1)
    store = dist.FileStore(os.path.join(folder, "store"), size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    while True:
        function, args = pipe.recv()
        try:
            pipe.send((True, function(*args)))
        except BaseException:
            pipe.send((False, traceback.format_exc()))


class Processes:
    """Some ranks that wait for work. They start when first needed, and again after a failure."""

    def __init__(self, size):
        self.size = size
        self.processes = []

    def _start(self):
        self.folder = tempfile.TemporaryDirectory()
        self.pipes = []
        for rank in range(self.size):
            ours, theirs = _CONTEXT.Pipe()
            args = (rank, self.size, self.folder.name, theirs)
            process = _CONTEXT.Process(target=_serve, args=args, daemon=True)
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)

    def start(self, function, *args):
        """Starts a module's function on each rank, and does not wait for it."""
        if not self.processes:
            self._start()
        for pipe in self.pipes:
            pipe.send((function, args))

    def run(self, function, *args, seconds=120):
        """Returns what a module's function returns on each rank. Return arrays, not tensors."""
        self.start(function, *args)
        results = {}
        deadline = time.monotonic() + seconds
        try:
            while waiting := [pipe for pipe in self.pipes if pipe not in results]:
                ready = wait(waiting, deadline - time.monotonic())
                assert ready, f"{len(waiting)} of the ranks did not finish in {seconds} s"
                for pipe in ready:
                    succeeded, results[pipe] = pipe.recv()
                    assert succeeded, f"On rank {self.pipes.index(pipe)}: {results[pipe]}"
        except BaseException:
            self.close()
            raise
        return [results[pipe] for pipe in self.pipes]

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes = []

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()
