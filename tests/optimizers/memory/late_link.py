"""Stands in for the link to a GPU, so that the plan of transfers can be tested without one.

A copy happens as late as CUDA may let it: when it, or a later one in its direction, is awaited.
Until then its target holds NaN. Its source is read either then, or as early as may be.
"""

import ctypes
from collections import Counter, deque

import torch


class LateLink:
    def __init__(self, gpu):
        self._queues = {"fetch": deque(), "send": deque()}

    @staticmethod
    def key_for(tensor):
        return 0, 0

    def allocate_like(self, grad):
        type(self).allocations += 1
        return torch.zeros_like(grad)

    def view(self, loan):
        host = loan.host
        memory = (ctypes.c_char * (host.numel() * host.element_size())).from_address(
            host.data_ptr()
        )
        memory.loan = loan  # The view holds this, as one on a GPU does.
        return torch.frombuffer(memory, dtype=host.dtype).as_strided(host.shape, host.stride()).data

    def fetch(self, host):
        fetched = torch.full_like(host, torch.nan)
        return fetched, self._queued("fetch", host, fetched)

    def send(self, grad, host):
        return self._queued("send", grad.data, host.fill_(torch.nan))

    def wait(self, ticket):
        queue = self._queues[ticket[0]]
        while any(each is ticket for each in queue):
            _, source, target = queue.popleft()
            target.data.copy_(source)
            self.under_way[ticket[0]] -= source.numel() * source.element_size()

    def hand_over(self):
        assert not any(self._queues.values()), "a copy was never awaited"

    def _queued(self, kind, source, target):
        source = source.clone() if self.reads_early else source
        self._queues[kind].append(ticket := (kind, source, target))
        self.under_way[kind] += source.numel() * source.element_size()
        self.most[kind] = max(self.most[kind], self.under_way[kind])
        self.copies[kind] += 1
        return ticket


def with_fresh_counts(reads_early=False):
    counts = {name: Counter() for name in ("under_way", "most", "copies")}
    return type("Link", (LateLink,), {**counts, "allocations": 0, "reads_early": reads_early})
