"""Gloo ranks on this machine that stay up between tests, since starting one takes seconds."""

import multiprocessing
import tempfile
import time
import traceback
import warnings
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

_PATIENCE = timedelta(minutes=5)  # A call may import DeepSpeed on a busy machine.
_SLOW_IMPORTS = ["torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.fsdp"]


class Ranks:
    """Processes of which the first few form a world for each call."""

    def __init__(self):
        # A fork server imports torch once for all, but a fork cannot use CUDA.
        method = "spawn" if torch.cuda.is_available() else "forkserver"
        self._context = multiprocessing.get_context(method)
        self._context.set_forkserver_preload(_SLOW_IMPORTS)
        self._processes, self._pipes = [], []

    def run(self, count, function, *args, **kwargs):
        """Calls `function` on `count` ranks, and returns what each of them returned."""
        while len(self._processes) < count:
            self._start_one()
        try:
            with tempfile.TemporaryDirectory() as folder:
                meeting_place = Path(folder, "store").as_uri()
                for rank, pipe in enumerate(self._pipes[:count]):
                    pipe.send((meeting_place, rank, count, function, args, kwargs))
                return _answers(self._pipes[:count])
        except BaseException:
            self.stop()  # The others may be waiting in a collective.
            raise

    def stop(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._processes, self._pipes = [], []

    def _start_one(self):
        ours, theirs = self._context.Pipe()
        process = self._context.Process(target=_serve, args=(theirs,), daemon=True)
        process.start()
        theirs.close()
        self._processes.append(process)
        self._pipes.append(ours)


def _answers(pipes):
    deadline = time.monotonic() + _PATIENCE.total_seconds()
    answers = {}
    while waiting := [pipe for pipe in pipes if pipe not in answers]:
        ready = wait(waiting, deadline - time.monotonic())
        if not ready:
            pytest.fail(f"ranks {list(map(pipes.index, waiting))} hang", pytrace=False)
        for pipe in ready:
            failure, answers[pipe] = pipe.recv()
            if failure:
                pytest.fail(f"on rank {pipes.index(pipe)}:\n{failure}", pytrace=False)
    return [answers[pipe] for pipe in pipes]


def _serve(pipe):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    while True:
        try:
            pipe.send((None, _call(*pipe.recv())))
        except EOFError:
            return
        except (Exception, pytest.fail.Exception):
            pipe.send((traceback.format_exc(), None))


def _call(meeting_place, rank, count, function, args, kwargs):
    dist.init_process_group("gloo", meeting_place, _PATIENCE, count, rank)
    torch.manual_seed(0)
    answer = function(*args, **kwargs)
    dist.barrier()
    dist.destroy_process_group()
    return answer
