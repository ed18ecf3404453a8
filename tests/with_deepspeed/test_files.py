"""async_io and pin_memory, called as DeepSpeed calls them. Most need no DeepSpeed."""

import contextlib
import errno
import os
import resource
import zipfile
import zlib
from pathlib import Path
from unittest import mock

import pytest
import torch

from fusedopt._compat import tensor_over
from fusedopt.deepspeed._contracts import NEWEST
from fusedopt.deepspeed._io import checksums, pinned
from fusedopt.deepspeed._ops import OPS

OP = OPS["async_io"](NEWEST)
SEVERAL_PIECES = (9 << 20) // 4
BFLOAT16 = pytest.param(torch.bfloat16, marks=pytest.mark.needs_torch(1, 8))


@pytest.fixture
def handle():
    return OP.aio_handle(1 << 20, 8, False, True, 2)


@pytest.fixture
def path(tmp_path):
    return str(tmp_path / "0.tensor.swp")


@pytest.fixture
def locked(handle):
    made = []

    def make(count, dtype=torch.float32):
        made.append(handle.new_cpu_locked_tensor(count, torch.empty(0, dtype=dtype)))
        return made[-1]

    yield make
    for tensor in made:
        handle.free_cpu_locked_tensor(tensor)


def contents(path, dtype=torch.float32):
    return tensor_over(bytearray(Path(path).read_bytes()), dtype)


def is_open(path):
    status = os.stat(path)
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # It may have been closed since.
            if os.path.samestat(os.fstat(int(descriptor)), status):
                return True
    return False


@pytest.mark.parametrize("count", [1, 128, 1001, SEVERAL_PIECES, SEVERAL_PIECES + 3])
def test_a_file_holds_the_tensors_bytes_and_reads_back(handle, locked, path, count):
    written, read = locked(count).normal_(), locked(count)
    assert handle.sync_pwrite(written, path) == 1
    assert torch.equal(contents(path), written)
    assert handle.sync_pread(read, path) == 1
    assert torch.equal(read, written)


@pytest.mark.parametrize("dtype", [torch.float32, BFLOAT16, torch.uint8])
@pytest.mark.parametrize(
    "view", [lambda x: x, lambda x: x[1:], lambda x: x.T, lambda x: x[:, ::2], lambda x: x[0, 0]]
)
def test_any_tensor_will_do(handle, path, device, dtype, view):
    written = view((100 * torch.rand(64, 50, device=device)).to(dtype))
    read = view(torch.zeros(64, 50, device=device, dtype=dtype))
    handle.sync_pwrite(written, path)
    assert torch.equal(contents(path, dtype), written.flatten().cpu())
    handle.sync_pread(read, path)
    assert torch.equal(read, written)


def test_transfers_run_in_order_and_wait_counts_them(handle, locked, path):
    first, second, seen, last = (locked(SEVERAL_PIECES).normal_() for _ in range(4))
    assert handle.async_pwrite(first, path, 0) == 0
    assert handle.async_pread(seen, path, 0) == 0
    assert handle.async_pwrite(torch.empty(0), path, 0) == 0
    assert handle.async_pwrite(second, path, 0) == 0
    assert handle.async_pread(last, path, 0) == 0
    assert (handle.wait(), handle.wait()) == (5, 0)
    assert torch.equal(seen, first)
    assert torch.equal(last, second)


@pytest.mark.parametrize("offset", [1024, 7])
def test_an_offset_leaves_the_rest_of_the_file(handle, path, offset):
    whole, part, read = torch.randn(4096), torch.randn(1024), torch.zeros(1024)
    handle.sync_pwrite(whole, path)
    handle.sync_pwrite(part, path, 4 * offset)
    whole[offset : offset + 1024] = part
    assert torch.equal(contents(path), whole)
    handle.sync_pread(read, path, file_offset=4 * offset)
    assert torch.equal(read, part)


def test_a_descriptor_is_written_at_its_offsets_and_stays_open(handle, locked, path):
    """DeepSpeed's checkpoint writer opens its file to append."""
    tensor = locked(SEVERAL_PIECES).normal_()
    with open(path, "ab") as file:
        for offset in (0, 4 * SEVERAL_PIECES):
            handle.async_pwrite(tensor, file.fileno(), offset)
        assert handle.wait() == 2
        file.write(bytes(4))
    assert torch.equal(contents(path), torch.cat([tensor, tensor, torch.zeros(1)]))


def test_a_missing_file_is_named_at_once(handle, path):
    with pytest.raises(FileNotFoundError, match=r"0\.tensor\.swp"):
        handle.async_pread(torch.zeros(4), path)
    assert handle.wait() == 0


def test_a_short_file_is_named_and_the_other_transfers_finish(handle, path):
    written, long, fitting = torch.randn(256), torch.zeros(512), torch.zeros(256)
    handle.sync_pwrite(written, path)
    handle.async_pread(long, path)
    handle.async_pread(fitting, path)
    with pytest.raises(OSError, match=r"read 2048 bytes.*ends after 1024 bytes.*0\.tensor\.swp"):
        handle.wait()
    assert torch.equal(fitting, written)
    assert not is_open(path)
    assert handle.sync_pread(fitting, path) == 1


def test_a_write_that_runs_out_of_room_is_named(handle, path):
    """A limit on the size of files cuts a write short as a full disk does, and fails the next."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(OSError, match=r"could not write.*0\.tensor\.swp") as caught:
            handle.sync_pwrite(torch.zeros(1 << 19), path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG


def test_partial_calls_are_continued(handle, path):
    def a_little(call):
        return lambda descriptor, buffers, at: call(descriptor, [buffers[0][:1000]], at)

    written, read = torch.randn(4096), torch.zeros(4096)
    with mock.patch.multiple(os, preadv=a_little(os.preadv), pwritev=a_little(os.pwritev)):
        handle.sync_pwrite(written, path)
        handle.sync_pread(read, path)
    assert torch.equal(read, written)


def test_a_file_system_need_not_have_direct_io(handle, path):
    def open_without(file, flags, mode, real=os.open):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return real(file, flags, mode)

    written = torch.randn(1024)
    with mock.patch.object(os, "open", open_without):
        handle.sync_pwrite(written, path)
    assert torch.equal(contents(path), written)


def test_validation_finds_a_file_that_has_changed(handle, locked, path):
    tensor, read = locked(1024).normal_(), locked(1024)
    assert OP.aio_write(tensor, path, 1 << 20, 8, False, True, True) == 0
    assert OP.aio_read(read, path, 1 << 20, 8, False, True, True) == 0
    assert torch.equal(read, tensor)
    losing = mock.patch.object(os, "pwritev", lambda _, buffers, at: len(buffers[0]))
    with losing, pytest.raises(OSError, match=r"differs from the tensor.*0\.tensor\.swp"):
        handle.pwrite(tensor.add_(1), path, True, False)


def test_a_handle_takes_each_releases_keywords():
    for keyword in ("intra_op_parallelism", "num_threads"):
        handle = OP.aio_handle(block_size=4096, queue_depth=2, **{keyword: 3})
        assert (handle.get_thread_count(), handle.get_alignment()) == (3, 1536)
    with pytest.raises(ValueError, match="at least one thread"):
        OP.aio_handle(intra_op_parallelism=0)


@pytest.mark.needs_torch(1, 8)
def test_locked_memory_is_known_to_every_handle_until_it_is_freed(handle):
    other = OPS["pin_memory"](NEWEST).pin_handle()
    tensor = other.new_cpu_locked_tensor(1000, torch.empty(0, dtype=torch.bfloat16)).fill_(2)
    assert (tensor.dtype, tensor.shape, tensor.data_ptr() % 4096) == (torch.bfloat16, (1000,), 0)
    assert tensor[3:]._base is tensor
    assert handle.is_pinned(tensor[10:])
    assert not handle.is_pinned(tensor.clone())
    assert other.free_cpu_locked_tensor_by_ptr(tensor.data_ptr())
    assert not handle.free_cpu_locked_tensor(tensor)
    assert not handle.is_pinned(tensor)
    assert tensor.float().sum() == 2000


def test_memory_that_may_not_be_locked_is_used_with_a_warning(handle, locked, caplog):
    pinned._warn_of_unlocked_memory.cache_clear()
    with mock.patch.object(pinned._libc, "mlock", return_value=-1):
        assert all(handle.is_pinned(locked(8)) for _ in range(2))
    assert caplog.text.count("ulimit -l") == 1


def test_memory_that_cannot_be_had_is_the_error_that_deepspeed_catches(handle):
    with pytest.raises(RuntimeError, match=f"could not take {1 << 60} bytes"):
        handle.new_cpu_locked_tensor(1 << 58, torch.empty(0))


def test_a_method_that_a_later_release_adds_is_named(handle):
    with pytest.raises(AttributeError, match="async_io op, but not its function cancel"):
        handle.cancel()


@pytest.mark.parametrize("count", [0, 1, 63, 100_003])
@pytest.mark.parametrize("start", [0, 0xFFFFFFFF, 12345])
def test_checksums_are_zlibs(count, start):
    source = torch.randint(256, (count + 1,), dtype=torch.uint8)[1:]
    target = torch.zeros(count, dtype=torch.uint8)
    expected = zlib.crc32(bytes(source.tolist()), start)
    assert OP.has_fast_crc32()
    assert OP.crc32(data=source, crc=start) == expected
    assert OP.copy_crc32(dst=target, src=source, crc=start, nt=True) == expected
    assert torch.equal(target, source)
    assert OP.crc32(source) == OP.copy_crc32(target, source) == zlib.crc32(bytes(source.tolist()))


@pytest.mark.needs_torch(1, 13)
@pytest.mark.parametrize(
    "spoil", [lambda x: x.float(), lambda x: x.repeat(2)[::2], lambda x: x.to("meta")]
)
def test_checksums_take_only_plain_bytes_of_one_size(spoil):
    good, bad = torch.zeros(4, dtype=torch.uint8), spoil(torch.ones(4, dtype=torch.uint8))
    for function, *tensors in [
        (OP.crc32, bad),
        (OP.copy_crc32, good, bad),
        (OP.copy_crc32, bad, good),
    ]:
        with pytest.raises(RuntimeError, match="contiguous uint8 tensors on the CPU"):
            function(*tensors)
    with pytest.raises(RuntimeError, match="5 bytes into 4"):
        OP.copy_crc32(good, torch.ones(5, dtype=torch.uint8))
    assert not good.any()


def test_deepspeeds_fast_checkpoints_are_written_and_read(ops, tmp_path):
    reading = pytest.importorskip("deepspeed.io.fast_file_reader")
    from deepspeed.checkpoint import aio_io

    first, second, saved = tmp_path / "first.pt", tmp_path / "second.pt", torch.randn(3, 500_001)
    torch.save({"rows": saved}, first)
    mapped = torch.load(first, mmap=True)
    assert torch.equal(reading.FastFileReader().read_tensors([mapped["rows"]], first)[0], saved)
    with mock.patch.object(aio_io, "SAVE_WINDOW", 1 << 20), mock.patch.dict(aio_io._settings):
        assert aio_io.enable_if_usable(str(first), str(tmp_path))
        with mock.patch.object(checksums, "crc32", wraps=checksums.crc32) as checksum:
            aio_io.save(mapped, str(second), str(first))
    assert checksum.called
    assert zipfile.ZipFile(second).testzip() is None
    assert torch.equal(torch.load(second)["rows"], saved)
