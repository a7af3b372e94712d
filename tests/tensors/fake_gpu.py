"""A stand-in for the CUDA driver. It queues work as a stream does, and records who calls it."""

import contextlib
import ctypes
import threading
from collections import defaultdict, deque

import numpy as np

from tensortap.tensors.checksums import reference as checksum
from tensortap.tensors.probes import record, reference
from tensortap.tensors.probes.known_answers import Kernels


def _words(address, count):
    return np.ctypeslib.as_array((ctypes.c_uint64 * count).from_address(address))


def _recorded(method):
    def call(self, *arguments):
        self.callers.add(threading.current_thread())
        return method(self, *arguments)

    return call


class FakeGpu:
    """Its "device memory" is host memory, and nothing runs until `run` says so."""

    bandwidth = 1e12

    def __init__(self):
        self.callers, self.failed = set(), False
        self.kernels = Kernels(self, "cuda:0")
        self.current_stream = 0
        self._queues, self._graph = defaultdict(deque), None

    @property
    def pending(self):
        return sum(map(len, self._queues.values()))

    def run(self, stream=None):
        for queue in self._queues.values() if stream is None else [self._queues[stream]]:
            while queue:
                queue.popleft()()

    @contextlib.contextmanager
    def capture(self):
        """Yield a function that replays what was launched in the block."""
        self._graph = graph = []
        yield lambda: self._queues[self.current_stream].extend(graph)
        self._graph = None

    def _launch(self, on, work):
        (self._queues[on] if self._graph is None else self._graph).append(work)

    @_recorded
    def stream(self):
        return self.current_stream

    @_recorded
    def capturing(self):
        return self._graph is not None

    @_recorded
    def wait(self):
        self.run(self.current_stream)

    @_recorded
    def wait_for_all(self):
        self.run()

    @_recorded
    def checksum(self, region, start, stop, out, on):
        def work():
            _words(out, 1)[:] += np.uint64(checksum.reference(region, start, stop))

        self._launch(on, work)

    @_recorded
    def allocate(self, words):
        memory = np.zeros(words, np.uint64)
        return memory, memory.ctypes.data

    @_recorded
    def allocate_pinned(self, words):
        return np.zeros(words, np.uint64)

    @_recorded
    def upload(self, array):
        memory = array.copy()
        return memory, memory.ctypes.data

    @_recorded
    def probe(self, view, out, live_rows, bounds, tick, on):
        dimensions = [(view.layout.rows, view.layout.row_stride), *view.layout.inner]
        size = view.dtype.size + sum((count - 1) * stride for count, stride in dimensions)
        data = np.frombuffer(ctypes.string_at(view.address, size), np.uint8)

        def work():
            live = int(_words(live_rows, 1).view(np.int64)[0])
            low, high = _words(bounds, 2).view(np.float64)
            if live >= 0:
                probe, records = reference.probe_for(view.dtype), _words(out, record.WORDS)[None]
                probe(data.ctypes.data, view.layout, records, 0, live, low, high, tick)

        self._launch(on, work)

    @_recorded
    def configure(self, control, live_rows, bounds, words, on):
        def work():
            _words(control, 1).view(np.int64)[0] = live_rows
            _words(control, 1 + words)[1:] = _words(bounds, words + 1)[:words]

        self._launch(on, work)

    @_recorded
    def collect(self, table, host, seal, control, records, on):
        def work():
            if control:
                _words(control, 1).view(np.int64)[0] = -1
            source = _words(table, records * record.WORDS).reshape(records, -1)
            source[:, record.SEAL] = np.uint64(seal) - source.sum(axis=1)
            _words(host, source.size)[:] = source.ravel()
            source[:] = 0

        self._launch(on, work)
