import contextlib
import errno
import os
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mpqueue._channel import arena, segment
from mpqueue._channel.arena import CALLER, FIRST_WORKER, Arena


@contextlib.contextmanager
def files(size=None):
    fds = segment.open_growing_segment(), segment.open_file()
    try:
        if size:
            os.ftruncate(fds[0], size)
        yield fds
    finally:
        for fd in fds:
            os.close(fd)


def allocated(fd):
    return os.fstat(fd).st_blocks * 512


sizes = st.one_of(st.integers(1, 100), st.integers(4000, 9000), st.integers(60_000, 70_000))
steps = st.one_of(
    st.tuples(st.just("store"), st.integers(0, 2), st.lists(sizes, min_size=1, max_size=3)),
    st.tuples(st.sampled_from(["drop", "drop", "trim"]), st.integers(0, 20), st.none()),
)


@given(script=st.lists(steps, max_size=50), seed=st.integers(), size=st.sampled_from([None, 1 << 20]))
def test_every_live_block_keeps_its_bytes(script, seed, size):
    chance = random.Random(seed)
    with files(size) as fds, pytest.MonkeyPatch.context() as patch:
        patch.setattr(arena, "IN_USE", 100_000)
        patch.setattr(arena, "KEPT", 50_000)
        patch.setattr(arena, "_MAPPED", 8000)
        writers = [Arena(fds, region, 2) for region in (CALLER, FIRST_WORKER, FIRST_WORKER + 1)]
        model = []
        for step, which, lengths in script:
            if step == "store":
                body, *buffers = map(chance.randbytes, lengths)
                with contextlib.suppress(*[OSError] if size else []):
                    model.append((writers[which].store([body[:7], body[7:]], buffers), body, buffers))
            elif step == "trim":
                writers[which % 3].trim()
            elif model:
                del model[which % len(model)]
            assert all(writers[0].load(each[0].reference) == each[1:] for each in model)


def test_freed_space_is_reused_and_then_given_back():
    with files() as fds:
        writer = Arena(fds, CALLER, 1)
        for _ in range(200):
            writer.store([bytes(1 << 20)])
        assert allocated(fds[0]) < 3 << 20
        writer.trim()
        assert allocated(fds[0]) < 1 << 16


def test_what_passes_the_budget_goes_to_disk(monkeypatch):
    monkeypatch.setattr(arena, "IN_USE", 8 << 20)
    with files() as fds:
        writer = Arena(fds, CALLER, 1)
        blocks = [writer.store([bytes([n]) * (1 << 20)]) for n in range(40)]
        assert allocated(fds[0]) < 9 << 20
        assert [writer.load(block.reference)[0][-1] for block in blocks] == list(range(40))


def test_small_blocks_that_have_filled_a_region_make_way_for_a_large_one():
    with files(3 << 20) as fds:
        writer = Arena(fds, CALLER, 1)
        blocks = [writer.store([bytes([n % 256]) * 1024]) for n in range(2048)]
        with pytest.raises(OSError, match="ulimit -f"):
            writer.store([b"x"])
        del blocks[10:]
        large = writer.store([b"x" * (1 << 20)])
        assert writer.load(large.reference)[0] == b"x" * (1 << 20)
        assert [writer.load(each.reference)[0] for each in blocks] == [bytes([n]) * 1024 for n in range(10)]


def test_a_writer_with_no_room_asks_for_some():
    with files(3 << 20) as fds:
        writer = Arena(fds, CALLER, 1)
        blocks = [writer.store([bytes(1 << 20)]) for _ in fds]
        writer.make_room = lambda: bool(blocks and blocks.pop())
        kept = [writer.store([bytes(1 << 20)]) for _ in fds]
        with pytest.raises(OSError, match="no room"):
            kept.append(writer.store([b"x"]))


def test_a_full_disk_is_an_error():
    with files(3 << 20) as fds, open("/dev/full", "wb", buffering=0) as full:
        writer = Arena((fds[0], full.fileno()), CALLER, 1)
        blocks = [writer.store([bytes(1 << 17)]) for _ in range(4)]
        with pytest.raises(OSError) as caught:
            blocks.append(writer.store([b"x"]))
    assert caught.value.errno == errno.ENOSPC


def test_files_have_no_name_and_are_private():
    with files() as fds:
        assert [(os.fstat(fd).st_nlink, os.fstat(fd).st_mode & 0o77) for fd in fds] == [(0, 0), (0, 0)]
