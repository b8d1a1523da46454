"""A mixture with part of its file in memory, beside llama.cpp under the same bound. For Linux.

It needs no memory cgroup: while a program runs, this one counts the cached pages of the model's
file, and drops the oldest experts from the cache and from the program whenever there are too many.
The other weights stay, as they would under the kernel's LRU, and count towards the bound. Dropping
another process's pages needs CAP_SYS_NICE. Nothing else may have the files mapped.
"""

import argparse
import ctypes
import json
import mmap
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy
import psutil

CHUNK, POLL_SECONDS = 512 << 10, 0.02
PROCESS_MADVISE, PAGEOUT = 440, 21
LIBC = ctypes.CDLL(None, use_errno=True)


def expert_ranges(file: Path) -> Iterator[tuple[int, int]]:
    if file.suffix == ".gguf":
        from gguf import GGUFReader

        for tensor in GGUFReader(file).tensors:
            if "_exps.weight" in tensor.name:
                yield tensor.data_offset, tensor.data_offset + tensor.n_bytes
        return
    with file.open("rb") as opened:
        size = int.from_bytes(opened.read(8), "little")
        for name, entry in json.loads(opened.read(size)).items():
            if ".experts." in name:
                yield tuple(8 + size + offset for offset in entry["data_offsets"])


class BoundedFile:
    def __init__(self, file: Path, share: float) -> None:
        self.file, self.size = file.resolve(), file.stat().st_size
        self.bound = int(share * self.size)
        self._view = numpy.memmap(file, mode="r")
        self._descriptor = os.open(file, os.O_RDONLY)
        self._pages = numpy.zeros((-(-self.size // CHUNK), CHUNK // mmap.PAGESIZE), numpy.uint8)
        self._is_expert = numpy.zeros(len(self._pages), bool)
        for start, end in expert_ranges(file):
            self._is_expert[-(-start // CHUNK) : end // CHUNK] = True
        self._cached, self._read_at = numpy.zeros((2, len(self._pages)))

    def clear(self) -> None:
        os.fsync(self._descriptor)
        os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_DONTNEED)

    def trim(self, pid: int) -> float:
        """Returns the share of the file that was in memory."""
        arguments = self._view.ctypes.data, self.size, self._pages.ctypes.data
        LIBC.mincore(*map(ctypes.c_long, arguments))
        cached = self._pages.sum(1) * float(mmap.PAGESIZE)
        self._read_at[cached > self._cached], self._cached = time.monotonic(), cached
        total = cached.sum()
        if total > self.bound:
            chunks = numpy.flatnonzero(self._is_expert & (cached > 0))
            oldest = chunks[self._read_at[chunks].argsort(kind="stable")]
            # A little more, for what is read until the next look.
            count = cached[oldest].cumsum().searchsorted(total - 0.97 * self.bound) + 1
            self._drop(pid, oldest[:count] * CHUNK)
            cached[oldest[:count]] = 0
        return total / self.size

    def _drop(self, pid: int, offsets: numpy.ndarray) -> None:
        process = os.pidfd_open(pid)
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
            if not line.endswith(str(self.file)):
                continue
            span, _, first, *_ = line.split()
            start, end = (int(address, 16) for address in span.split("-"))
            addresses = offsets - int(first, 16) + start
            for address in addresses[(addresses >= start) & (addresses + CHUNK <= end)]:
                vector = (ctypes.c_long * 2)(address, CHUNK)
                arguments = PROCESS_MADVISE, process, ctypes.addressof(vector), 1, PAGEOUT, 0
                LIBC.syscall(*map(ctypes.c_long, arguments))
        os.close(process)
        for offset in offsets.tolist():
            os.posix_fadvise(self._descriptor, offset, CHUNK, os.POSIX_FADV_DONTNEED)


def run_bounded(file: BoundedFile, *command: object) -> str:
    """The command prints llama-bench's JSON. What it held and read shows that the bound worked."""
    file.clear()
    words, shares = list(map(str, command)), []
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as child:
        while child.poll() is None:
            read = psutil.Process(child.pid).io_counters().read_bytes
            shares.append(file.trim(child.pid))
            time.sleep(POLL_SECONDS)
        speeds = [row["avg_ts"] for row in json.load(child.stdout)]
    held = statistics.median(share for share in shares if share > 0.8 * file.bound / file.size)
    return (
        f"prefill {speeds[0]:.0f}, decode {speeds[1]:.1f} tokens/s; held {held:.0%} of "
        f"{file.size / 1e6:.0f} MB, read {read / 1e9:.2f} GB"
    )


def time_ours(folder: Path, memory: int, threads: int, prompt: int, new: int) -> None:
    """As llama-bench does, it warms up and then feeds random tokens, so that the experts vary."""
    import torch

    import lowbit_llm
    from lowbit_llm.quantize import memory_check

    memory_check.available_bytes = lambda: memory
    torch.set_num_threads(threads)
    model, speeds = lowbit_llm.AutoModelForCausalLM.load_low_bit(folder), []
    for calls, tokens in ((1, prompt), (1, prompt), (new, 1)):
        cache, start = None, time.perf_counter()
        for ids in torch.randint(model.config.vocab_size, (calls, 1, tokens)):
            with torch.inference_mode():
                cache = model(ids, past_key_values=cache, logits_to_keep=1).past_key_values
        speeds.append({"avg_ts": calls * tokens / (time.perf_counter() - start)})
    print(json.dumps(speeds[1:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ours", type=Path, help="a low-bit save with one shard")
    parser.add_argument("gguf", type=Path)
    parser.add_argument("llama", type=Path, help="the folder of llama-bench")
    parser.add_argument("--share", type=float, default=0.5)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--prompt", type=int, default=256)
    parser.add_argument("--new", type=int, default=128)
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    ours = BoundedFile(arguments.ours / "model.safetensors", arguments.share)
    threads, prompt, new = arguments.threads, arguments.prompt, arguments.new
    if arguments.worker:
        return time_ours(arguments.ours, ours.bound, threads, prompt, new)
    theirs = BoundedFile(arguments.gguf, arguments.share)
    # Repacking would copy the weights out of the file, and so past the bound.
    options = f"-t {threads} -p {prompt} -n {new} --repack 0 -r 1 -o json".split()
    peer = arguments.llama / "llama-bench", "-m", arguments.gguf, *options
    for _ in range(arguments.rounds):
        print("ours:", run_bounded(ours, sys.executable, *sys.argv, "--worker"), flush=True)
        print("llama.cpp:", run_bounded(theirs, *peer), flush=True)
    return None


if __name__ == "__main__":
    main()
