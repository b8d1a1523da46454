"""Forks, and what is sent to other processes."""

import gc
import os
import pickle
import runpy
import signal
import threading
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import torch.multiprocessing
from tiny import low_bit_model, random_ids
from torch.overrides import TorchFunctionMode

from lowbit_llm.kernels import recycling, threads

IDS = random_ids(1, 90)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_runs_a_model_that_another_thread_was_in_at_the_fork():
    model = low_bit_model()
    expected, parent = model(IDS).logits, os.getpid()
    has_entered, has_forked = threading.Event(), threading.Event()

    def wait_for_the_fork(*_):
        if os.getpid() == parent:
            has_entered.set()
            has_forked.wait()

    model.model.rotary_emb.register_forward_pre_hook(wait_for_the_fork)
    thread = threading.Thread(target=model, args=[IDS])
    thread.start()
    has_entered.wait()
    if (child := os.fork()) == 0:
        try:
            signal.alarm(30)
            os._exit(0 if torch.equal(model(IDS).logits, expected) else 1)
        finally:
            os._exit(2)
    has_forked.set()
    thread.join()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0


def test_a_cache_sent_through_torch_multiprocessing_serves_both_sides():
    model, other = low_bit_model(), torch.cat((IDS[:, :70], random_ids(1, 20, seed=1)), dim=1)
    cache = model(IDS[:, :70]).past_key_values
    received = pickle.loads(ForkingPickler.dumps(cache))
    gc.collect()
    for block in (each for blocks in recycling._kept.values() for each in blocks):
        block.fill_(-1)
    for each, ids in ((cache, IDS), (received, other)):
        logits = model(ids[:, 70:], past_key_values=each).logits
        assert torch.equal(logits, model(ids).logits[:, 70:])


def test_importing_makes_the_first_call_of_each_math_function_on_one_value():
    sizes = {}

    class Recording(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sizes.setdefault(function.__name__, result.numel())
            return result

    with Recording():
        runpy.run_module(threads.__name__)
    assert {sizes[name] for name in ("cos", "sin", "exp", "log", "sqrt")} == {1}
