"""A pytest plugin that sends every native call to a build for another platform.

REMOTE_LIBRARY holds the command, as JSON, that starts native/serve_calls.cpp under an emulator.
Pointers are found as a conservative garbage collector finds them: any word of a ctypes object or of
an int64 tensor that points into a live tensor or ctypes object is one.
"""

import bisect
import ctypes
import gc
import json
import os
import struct
import subprocess
from functools import partial

import pytest
import torch

from lowbit_llm.kernels import library

_CTYPES = (ctypes.Structure, ctypes.Array, ctypes.c_int64)
_frozen = []


def live_regions():
    """(address, size, whether it may hold pointers, the owner), sorted."""
    found = {}
    for each in _frozen + gc.get_objects():
        kind = type(each)
        if kind in (torch.Tensor, torch.nn.Parameter) and each.is_cpu:
            storage = each.untyped_storage()
            region = storage.data_ptr(), storage.nbytes(), each.dtype == torch.int64, each
        elif issubclass(kind, _CTYPES) and each._b_needsfree_:
            region = ctypes.addressof(each), ctypes.sizeof(each), True, each
        else:
            continue
        if region[1] > found.get(region[0], (0, 0))[1]:
            found[region[0]] = region
    return [found[address] for address in sorted(found)]


def words(*values):
    return struct.pack(f"<{len(values)}q", *values)


class RemoteLibrary:
    def __init__(self, command):
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._isas = self._process.stdout.readline().split()
        assert self._isas, "the remote library did not start"

    def lowbit_isa_name(self, index):
        return self._isas[index] if index < len(self._isas) else None

    lowbit_cpu_isa_name = lowbit_isa_name

    def lowbit_refused_isa(self):
        return None

    def __getattr__(self, name):
        return partial(self._call, name)

    def _call(self, name, *arguments):
        values = [ctypes.addressof(a) if isinstance(a, _CTYPES) else a for a in arguments]
        listed = (ctypes.c_int64 * len(values))(*values)
        regions = live_regions()
        starts = [region[0] for region in regions]
        sent, pointers = [(ctypes.addressof(listed), ctypes.sizeof(listed), True)], []
        for index, (address, size, has_pointers) in enumerate(sent):
            data = ctypes.string_at(address, size // 8 * 8 * has_pointers)
            for place, (word,) in enumerate(struct.iter_unpack("<q", data)):
                target = regions[bisect.bisect(starts, word) - 1][:3]
                if target[0] <= word < target[0] + target[1]:
                    sent += [] if target in sent else [target]
                    pointers += [index, 8 * place, sent.index(target), word - target[0]]
        contents = [ctypes.string_at(address, size) for address, size, _ in sent]
        message = [words(len(name) + 1), name.encode(), b"\0", words(len(sent))]
        message += [words(len(content)) + content for content in contents]
        self._process.stdin.write(b"".join([*message, words(len(pointers) // 4, *pointers)]))
        self._process.stdin.flush()
        [status] = struct.unpack("<q", self._process.stdout.read(8))
        with_pointers = set(pointers[::4])
        for index, ((address, size, _), before) in enumerate(zip(sent, contents, strict=True)):
            after = self._process.stdout.read(size)
            if index not in with_pointers and after != before:
                ctypes.memmove(address, after, size)
        return status


_remote = RemoteLibrary(json.loads(os.environ["REMOTE_LIBRARY"]))
library._library = lambda: _remote


@pytest.hookimpl(tryfirst=True)  # conftest.py freezes them too, which would hide them from us
def pytest_collection_finish():
    """Keeps the list of live objects short."""
    _frozen.extend(region[3] for region in live_regions())
    gc.freeze()
