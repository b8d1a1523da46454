"""Ranks that are forked once, meet on loopback, and then run whatever functions they are sent."""

import multiprocessing
import os
import pickle
import socket
import traceback
import warnings

import torch

from lowbit_llm.ranks import rendezvous

SECONDS = 120


def _serve(connection, rank, count, listener):
    torch.set_num_threads(1)
    port = listener.getsockname()[1]
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(count), MASTER_PORT=str(port))
    os.environ.update(LOCAL_WORLD_SIZE=str(count), MASTER_ADDR="127.0.0.1")
    if rank:
        listener.close()
    rendezvous.start_default_group(rank, count, None if rank else listener)
    while True:
        function, arguments = connection.recv()
        environment = dict(os.environ)
        try:
            with warnings.catch_warnings():
                result = function(rank, *arguments)
        except BaseException as error:
            result = error
            traceback.print_exc()  # which pytest shows only if the test fails
        os.environ.clear()
        os.environ.update(environment)
        # Plain pickles: multiprocessing's would move tensors to shared memory.
        connection.send_bytes(pickle.dumps(result))


class ForkedRanks:
    def __init__(self, count):
        context, self.processes, self._connections = multiprocessing.get_context("fork"), [], []
        with socket.create_server(("127.0.0.1", 0)) as listener:
            for rank in range(count):
                ours, theirs = context.Pipe()
                arguments = theirs, rank, count, listener
                self.processes.append(context.Process(target=_serve, args=arguments, daemon=True))
                self.processes[-1].start()
                self._connections.append(ours)
                theirs.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
            process.join()

    def start(self, function, *arguments):
        for connection in self._connections:
            connection.send((function, arguments))

    def outcome(self, rank):
        """What the function returned or raised there."""
        polls = (self._connections[rank].poll(1) for _ in range(SECONDS))
        assert any(polls), f"rank {rank} hangs"
        return self._connections[rank].recv()

    def outcomes(self, function, *arguments):
        self.start(function, *arguments)
        return [self.outcome(rank) for rank in range(len(self.processes))]

    def results(self, function, *arguments):
        outcomes = self.outcomes(function, *arguments)
        for outcome in outcomes:
            if isinstance(outcome, BaseException):
                raise outcome
        return outcomes
