"""Each `check` is a promise about tensors. They run on one pool."""

import logging
import os
import random
import resource
import warnings
from functools import partial
from unittest import mock

import numpy as np
import torch

import mpqueue
from tests.jobs import echo

warnings.simplefilter("ignore")  # PyTorch calls many of these kinds experimental or deprecated.
checks = []
check = checks.append


class Tagged(torch.Tensor):
    pass


def bits(tensor):
    return tensor.detach().contiguous().reshape(-1).view(torch.uint8).tolist()


def both_ways(pool, value):
    """As an argument and a result; and as the first and a later item of a map."""
    mapped = list(pool.map(echo, [value] * 12))
    return pool.submit(echo, value).result(), mapped[0], mapped[-1]


@check
def every_dtype_arrives_equal(pool):
    dtypes = {each for each in vars(torch).values() if type(each) is torch.dtype}
    for dtype in (each for each in dtypes if "qint" not in str(each) and "quint" not in str(each)):
        for size in 32, 4096:
            sent = torch.randint(2, (size,), dtype=torch.uint8).view(dtype)
            for got in both_ways(pool, sent):
                assert (got.dtype, got.shape, bits(got)) == (dtype, sent.shape, bits(sent))


@check
def every_layout_arrives_equal(pool):
    for side in 4, 64:
        grid = torch.randn(side, side)
        picture = torch.randn(2, 3, side, side).to(memory_format=torch.channels_last)
        dense = [grid.T, grid[1], grid[1, 1], grid[1].expand(3, -1), picture, grid[:0], grid.unfold(0, 2, 1)]
        for sent in dense:
            for got in both_ways(pool, sent):
                assert torch.equal(got, sent) and got.stride() == sent.stride() and not got.is_shared()
        numbers = torch.randn(side, dtype=torch.cfloat)
        tagged = grid.as_subclass(Tagged)
        tagged.tag = "kept"
        others = [grid[::2, 1::3], numbers.conj(), numbers.conj().imag, grid.to_sparse(), tagged]
        others += [
            grid.to_sparse_csr(),
            grid.to_sparse_bsc((2, 2)),
            grid.to(torch.uint16).as_subclass(Tagged),
        ]
        others += [grid.to_mkldnn()] if torch.backends.mkldnn.is_available() else []
        for sent in others:
            for got in both_ways(pool, sent):
                assert (type(got), got.layout, vars(got)) == (type(sent), sent.layout, vars(sent))
                assert torch.equal(got.to_dense(), sent.to_dense())
    quantized = torch.quantize_per_tensor(grid, 0.1, 3, torch.qint8)
    assert all(torch.equal(got, quantized) for got in both_ways(pool, quantized))
    for layout in torch.strided, torch.jagged:
        nested = torch.nested.nested_tensor([grid[0], grid[1, :3]], layout=layout)
        assert all(torch.equal(got.unbind()[1], grid[1, :3]) for got in both_ways(pool, nested))
    assert pool.submit(echo, torch.empty(3, device="meta")).result().is_meta


@check
def a_job_has_its_own_copy_as_of_the_call(pool):
    def refilled(size):
        buffer = torch.empty(size)
        for number in range(40):
            yield buffer.fill_(number)

    for size in 2, 600, 100_000:
        mine = torch.ones(size)
        assert pool.submit(torch.Tensor.zero_, mine).result().sum() == 0 and mine.sum() == size
        assert [each[-1].item() for each in pool.map(torch.Tensor.neg_, refilled(size))] == [
            *range(0, -40, -1)
        ]


@check
def a_view_takes_only_its_own_elements(pool):
    data = torch.arange(1_000_000.0)
    views = data[7:107], data[5000::1000], (data[200:300], data[201:301])
    got = pool.submit(echo, views).result()
    assert all(each.untyped_storage().nbytes() < 5000 for each in (got[0], got[1], *got[2]))


@check
def views_that_overlap_still_do(pool):
    def fill(views):
        for number, view in enumerate(views):
            view.add_(2**number)
        return [view.tolist() for view in views]

    chance = random.Random(0)
    for _ in range(100):
        data = torch.zeros(chance.choice([20, 300]), dtype=torch.int32)
        starts = [chance.randrange(len(data)) for _ in range(chance.randrange(2, 12))]
        views = [data[at : at + chance.choice([3, 40, 300]) : chance.choice([1, 1, 3])] for at in starts]
        views.insert(chance.randrange(2), data.view(torch.int16)[chance.randrange(9) :][:5])
        mapped = list(pool.map(fill, [views] * 6))
        assert pool.submit(fill, views).result() == mapped[-1] == fill(views)


@check
def a_module_trains_as_in_the_plain_call(pool):
    def train(model):
        model(torch.ones(2, 30)).sum().backward()

        return model

    model = torch.nn.Sequential(
        torch.nn.Linear(30, 30), torch.nn.BatchNorm1d(30), torch.nn.Linear(30, 30)
    ).eval()
    model[2].weight, model[0].bias.requires_grad, model[2].bias.note = model[0].weight, False, "kept"
    got = pool.submit(train, train(model)).result()
    assert got[2].weight is got[0].weight and got[2].bias.note == "kept"
    for theirs, ours in zip(got.parameters(), train(model).parameters(), strict=True):
        assert type(theirs) is torch.nn.Parameter and theirs.requires_grad == ours.requires_grad
        assert theirs.grad is ours.grad is None or torch.allclose(theirs.grad, ours.grad)
    computed = pool.submit(model, torch.ones(2, 30)).result()
    assert computed.requires_grad and computed.is_leaf


def mark(tensor, at):
    tensor[at] += 1
    return tensor


@check
def a_tensor_in_shared_memory_stays_shared(pool):
    in_file = torch.from_file("tensor.bin", shared=True, size=9)
    over_array = torch.from_numpy(pool.share(np.zeros(9, "f4")))
    for whole in torch.zeros(9).share_memory_(), pool.share(torch.zeros(9)), in_file, over_array:
        shared = whole[1:]
        assert pool.submit(mark, shared, 0).result().data_ptr() == shared.data_ptr()
        assert pool.submit(torch.Tensor.is_shared, shared).result() == shared.is_shared()
        pool.submit(partial(mark, shared), 1).result()
        list(pool.map(partial(mark, shared), range(8)))
        list(pool.map(mark, [shared] * 8, range(8)))
        assert whole.tolist() == [0, 3, 3, 2, 2, 2, 2, 2, 2]
    for model in torch.nn.Linear(2, 2).share_memory(), pool.share(torch.nn.Linear(2, 2)):
        list(pool.map(partial(lambda model, at: model.bias.data[at].fill_(7), model), range(2)))
        assert model.bias.tolist() == [7, 7]


@check
def a_private_mapping_is_copied(pool):
    mapped = torch.from_file("tensor.bin", shared=False, size=9).fill_(5)
    assert pool.submit(mark, mapped, 0).result()[0] == 6 and mapped[0] == 5


@check
def descriptors_do_not_run_out(pool):
    batches = (torch.full((4,), number).share_memory_() for number in range(1200))
    assert list(pool.map(lambda batch: int(batch[0]), batches)) == list(range(1200))


@check
def a_checkpoint_counts_the_default_dtype(pool):
    for dtype in (torch.float64, torch.float32):
        torch.set_default_dtype(dtype)
        with mock.patch("logging.lastResort", logging.NullHandler()):  # for the notice of what is discarded
            assert [each.dtype for each in pool.map(torch.ones, [1], checkpoint="ones")] == [dtype]


def made_or_crash(number):
    if number == 100:
        os._exit(1)
    return torch.full((4,), number).share_memory_() if number % 2 else torch.full((4,), number)


resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
with mpqueue.Pool(2) as pool:
    for each in checks:
        each(pool)
        print(each.__name__)
    outlasting = pool.map(made_or_crash, range(2500), errors="return")
assert [n for n, got in enumerate(outlasting) if not torch.is_tensor(got) or got[0] != n] == [100]
