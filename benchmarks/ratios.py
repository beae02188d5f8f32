"""Samples subjects in turn, so that a busy moment of the machine costs each of them alike."""

import statistics
import time

import pytest


def seconds(call, *args, **kwargs):
    began = time.perf_counter()
    call(*args, **kwargs)
    return time.perf_counter() - began


def medians(rounds, *samplers):
    samples = [[sample() for sample in samplers] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*samples, strict=True)]


@pytest.fixture
def report(request, capsys, record_property):
    def show(figures):
        record_property("figures", figures)
        with capsys.disabled():
            print(f"\n{request.node.name}: {figures}", end=" ")

    return show
