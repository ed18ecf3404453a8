"""No transfer is forgotten or reordered, whatever befalls its caller. These need no DeepSpeed."""

import gc
import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

from fusedopt.deepspeed._contracts import NEWEST
from fusedopt.deepspeed._io import AioHandle
from fusedopt.deepspeed._io.pinned import aligned_like
from fusedopt.deepspeed._ops import OPS
from with_deepspeed.test_files import contents, is_open

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")

OLD, NEW = torch.ones(1024), torch.full((1024,), 2.0)


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "0.tensor.swp"
    path.write_bytes(OLD.numpy().tobytes())
    return path


class Gate:
    """Holds up one kind of system call. The delay only gives a fault its chance to show."""

    def __init__(self, monkeypatch, name):
        self.reached, self.opened = threading.Event(), threading.Event()
        real = getattr(os, name)

        def call(*arguments):
            self.reached.set()
            self.opened.wait()
            return real(*arguments)

        monkeypatch.setattr(os, name, call)

    def open_soon(self):
        threading.Timer(0.1, self.opened.set).start()


@pytest.fixture
def gate(request, monkeypatch):
    gate = Gate(monkeypatch, getattr(request, "param", "pwritev"))
    yield gate
    gate.opened.set()


def unaligned():
    return aligned_like(torch.empty(0), 1025)[1:]


def with_ctrl_c(gate, call):
    def press():
        gate.reached.wait()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    def run():
        threading.Timer(0.1, press).start()
        call()

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs lack it.
    with pytest.raises(KeyboardInterrupt):
        run()
    signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize(
    ("call", "counted"),
    [
        (lambda handle, path: (handle.async_pwrite(NEW, path), handle.wait()), 1),
        (lambda handle, path: handle.sync_pwrite(NEW, path), 1),
        (lambda handle, path: handle.write(NEW, path, False), 0),
    ],
    ids=["wait", "sync_pwrite", "write"],
)
def test_the_next_wait_takes_over_from_one_that_ctrl_c_ended(path, gate, call, counted):
    handle = AioHandle()
    with_ctrl_c(gate, lambda: call(handle, path))
    gate.open_soon()
    assert handle.wait() == counted
    assert torch.equal(contents(path), NEW)
    assert not is_open(path)


def test_the_ops_own_read_follows_its_interrupted_write(path, gate):
    op, settings, read = OPS["async_io"](NEWEST), (1 << 20, 8, False, True, False), unaligned()
    with_ctrl_c(gate, lambda: op.aio_write(NEW, path, *settings))
    gate.open_soon()
    op.aio_read(read, path, *settings)
    assert torch.equal(read, NEW)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupt_at_any_moment_leaves_a_transfer_whole_or_unstarted(tmp_path):
    written, sizes = aligned_like(torch.ByteTensor(), 9 << 20).fill_(7), set()
    for moment in itertools.count():
        handle, path, moments = AioHandle(), tmp_path / "file", itertools.count()
        path.write_bytes(b"")

        def watch(*_, moments=moments, moment=moment):
            if next(moments) == moment:
                raise KeyboardInterrupt

        handle.sync_pread(torch.empty(0), path)  # Starts the threads, whose calls vary.
        try:
            sys.setprofile(watch)
            handle.sync_pwrite(written, path)
            sys.setprofile(None)
            break
        except KeyboardInterrupt:
            handle.wait()
        sizes.add(path.read_bytes().count(7))
        assert handle.sync_pread(torch.empty(0), path) == 1
    assert sizes == {0, len(written)}


def test_read_does_not_overtake_a_pending_write(path, gate):
    handle, read = AioHandle(), torch.zeros(1024)
    handle.async_pwrite(NEW, path)
    gate.open_soon()
    assert handle.read(read, path, False) == 0
    assert torch.equal(read, NEW)
    assert handle.wait() == 1


@pytest.mark.parametrize("gate", ["preadv"], indirect=True)
def test_write_does_not_overtake_a_pending_read(path, gate):
    handle, read = AioHandle(), torch.zeros(1024)
    handle.async_pread(read, path)
    gate.open_soon()
    handle.write(aligned_like(torch.empty(0), 1024), path, False)
    assert handle.wait() == 1
    assert torch.equal(read, OLD)


@pytest.mark.parametrize("gate", ["preadv"], indirect=True)
def test_a_write_sees_what_a_pending_read_puts_into_its_tensor(path, gate):
    handle, tensor, copy = AioHandle(), unaligned(), path.with_name("copy")
    handle.async_pread(tensor, path)
    gate.open_soon()
    handle.async_pwrite(tensor, copy)
    assert handle.wait() == 2
    assert torch.equal(contents(copy), OLD)


def test_a_transfer_is_validated_before_the_next_one_changes_its_file(path):
    handle = AioHandle()
    for tensor in (NEW, OLD):
        handle.pwrite(tensor, path, True, True)
    assert handle.wait() == 2


@pytest.mark.needs_torch(1, 9)
def test_a_tensor_from_inference_mode_can_be_read_into(path):
    with torch.inference_mode():
        read = torch.zeros(2048)[::2]
        AioHandle().sync_pread(read, path)
    assert torch.equal(read, OLD)


def in_a_forked_child(function):
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


@pytest.mark.parametrize("gate", ["preadv"], indirect=True)
def test_a_forked_child_inherits_what_is_pending_and_goes_on(path, gate):
    handle, read = AioHandle(), unaligned()

    def child():
        assert handle.wait() == 1
        assert torch.equal(read, OLD)
        assert handle.sync_pwrite(NEW, path) == 1

    handle.async_pread(read, path)
    gate.open_soon()
    in_a_forked_child(child)
    assert handle.wait() == 1
    assert torch.equal(read, OLD)
    assert torch.equal(contents(path), NEW)


def test_a_child_that_never_waits_still_writes(path, gate):
    handle = AioHandle()
    in_a_forked_child(lambda: (gate.open_soon(), handle.async_pwrite(NEW, path)))
    assert torch.equal(contents(path), NEW)


def test_a_transfer_that_begins_during_a_fork_is_named_in_the_child(path):
    program = f"""
import os, threading, torch
# It runs after the hooks that are registered later.
os.register_at_fork(before=lambda: handle.async_pwrite(torch.zeros(1024), {str(path)!r}))
from fusedopt.deepspeed._io import AioHandle

handle, opened, real = AioHandle(), threading.Event(), os.pwritev
os.pwritev = lambda *arguments: opened.wait() and real(*arguments)
if os.fork():
    os.wait()
    opened.set()
print(handle.wait())
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=120)
    assert b"could not write 4096 bytes at offset 0 (the process forked" in result.stderr
    assert result.stdout == b"1\n"
    assert not contents(path).bool().any()


def test_a_dropped_handle_finishes_and_leaves_nothing_open(path, gate):
    gc.collect()
    others = set(threading.enumerate())
    handle = AioHandle()
    handle.async_pwrite(NEW, path)
    threads = set(threading.enumerate()) - others
    gate.open_soon()
    del handle
    assert torch.equal(contents(path), NEW)
    assert not is_open(path)
    assert len(threads) == 4
    for thread in threads:
        thread.join(60)
        assert not thread.is_alive()


def test_a_failure_that_nothing_waits_for_is_logged(path, caplog):
    AioHandle().async_pread(torch.zeros(2048), path)
    assert f"the file ends after 4096 bytes): '{Path(path)}'" in caplog.text
