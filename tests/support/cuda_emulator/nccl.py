"""NCCL's functions, behind C entry points with the prototypes of nccl.h. They move bytes over MPI, in stream order.

What would hang or corrupt on real GPUs is a `Fault` here: ranks that differ in a call, its size, or its recording.
"""

import ctypes
import pickle
from ctypes import CFUNCTYPE, POINTER, c_int, c_size_t, c_void_p
from functools import partial, reduce
from itertools import count
from types import SimpleNamespace

import numpy as np
from mpi4py import MPI

from tests.support.cuda_emulator.kernels import require

_INVALID_USAGE = 5
_DTYPES = "int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64"
_MESSAGE = ctypes.create_string_buffer(b"invalid usage (run with NCCL_DEBUG=WARN for details)")


class UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)


_PROTOTYPES = {
    "ncclGetVersion": [POINTER(c_int)],
    "ncclGetUniqueId": [POINTER(UniqueId)],
    "ncclCommInitRank": [POINTER(c_void_p), c_int, UniqueId, c_int],
    "ncclAllReduce": [c_void_p, c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p],
    "ncclAllGather": [c_void_p, c_void_p, c_size_t, c_int, c_void_p, c_void_p],
    "ncclSend": [c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p],
    "ncclRecv": [c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p],
    "ncclGroupStart": [],
    "ncclGroupEnd": [],
}


class Nccl:
    """Every rank of the job must make one, even if it then does without."""

    def __init__(self, driver):
        self.version, self.refuses = 22809, False
        self._driver, self._world, self._ids = driver, MPI.COMM_WORLD.Dup(), count(1)
        self._communicators, self._group, self._captures = {}, None, []
        self._entry_points = {
            name: CFUNCTYPE(c_int, *parameters)(partial(self._enter, name)) for name, parameters in _PROTOTYPES.items()
        }
        self._entry_points["ncclGetErrorString"] = CFUNCTYPE(c_void_p, c_int)(lambda _: ctypes.addressof(_MESSAGE))

    def library(self):
        """As `ctypes.CDLL` gives it: the functions know nothing of their parameters."""
        functions = {name: ctypes.cast(entry, CFUNCTYPE(c_int)) for name, entry in self._entry_points.items()}
        return SimpleNamespace(**functions)

    def _enter(self, name, *arguments):
        self._driver.calls[name] += 1
        try:
            getattr(self, name)(*arguments)
        except Exception as error:  # which cannot pass through C
            print(f"NCCL WARN {name}: {error!r}", flush=True)
            return _INVALID_USAGE
        return 0

    def ncclGetVersion(self, version):
        version[0] = self.version

    def ncclGetUniqueId(self, made):
        """With zero bytes in the middle, as a socket's address has."""
        made[0] = UniqueId.from_buffer_copy(pickle.dumps((self._world.rank, next(self._ids))).rjust(128, b"\0"))

    def ncclCommInitRank(self, handle, ranks, unique_id, rank):
        self._driver.forbid_during_capture("making a communicator")
        root, tag = pickle.loads(bytes(unique_id).lstrip(b"\0"))
        own, world = (rank, self._world.rank, (self._driver.host, self._driver.gpu)), self._world
        if world.rank == root:
            members = sorted([own, *(world.recv(tag=tag) for _ in range(ranks - 1))])
            for _, member, _ in members:
                if member != root:
                    world.send(members, member, tag)
        else:
            world.send(own, root, tag)
            members = world.recv(source=root, tag=tag)
        numbers, in_world, gpus = zip(*members)
        require(numbers == tuple(range(ranks)), f"the ranks {numbers}")
        require(len(set(gpus)) == ranks, "Duplicate GPU detected")
        communicator = world.Create_group(world.group.Incl(in_world), tag)
        require(not self.refuses, "no transport")
        handle[0] = (1 << 40) + len(self._communicators)  # which a C int would cut
        self._communicators[handle[0]] = communicator, self._driver.gpu

    def _opened(self, handle, stream):
        communicator, gpu = self._communicators[handle]
        require(gpu == self._driver.gpu, "a communicator of another GPU")
        return communicator, self._driver.stream(stream), self._driver.heaps[gpu].view

    def _collective(self, call, source, handle, stream, combine):
        """`source` is its address and bytes, and `combine` takes every rank's, and a way to view memory."""
        communicator, stream, view = self._opened(handle, stream)
        if stream.captured is not None and not any(own is stream.captured for own in self._captures):
            self._captures.append(stream.captured)
        signature = call, "direct" if stream.captured is None else f"capture {len(self._captures)}"

        def run():
            signatures, parts = zip(*communicator.allgather((signature, view(*source).copy())))
            require(len(set(signatures)) == 1, f"the ranks differ: {signatures}")
            combine(parts, view)

        stream.enqueue(run)

    def ncclAllReduce(self, source, target, elements, data_type, operation, handle, stream):
        require(operation == 0, "not ncclSum")
        dtype = np.dtype(_DTYPES[data_type])

        def add(parts, view):
            """NCCL promises no order, so this one is not that of the ranks."""
            view(target, parts[0].size).view(dtype)[...] = reduce(np.add, (x.view(dtype) for x in reversed(parts)))

        self._collective(("reduce", elements, data_type), (source, elements * dtype.itemsize), handle, stream, add)

    def ncclAllGather(self, source, target, elements, data_type, handle, stream):
        def join(parts, view):
            view(target, len(parts) * nbytes)[...] = np.concatenate(parts)

        nbytes = elements * np.dtype(_DTYPES[data_type]).itemsize
        self._collective(("gather", elements, data_type), (source, nbytes), handle, stream, join)

    def ncclGroupStart(self):
        self._group = []

    def ncclSend(self, *arguments):
        self._point_to_point("Isend", *arguments)

    def ncclRecv(self, *arguments):
        self._point_to_point("Irecv", *arguments)

    def _point_to_point(self, verb, address, elements, data_type, peer, handle, stream):
        require(self._group is not None, "outside a group, ranks that both send would wait for each other")
        communicator, stream, view = self._opened(handle, stream)
        nbytes = elements * np.dtype(_DTYPES[data_type]).itemsize

        def start():
            return getattr(communicator, verb)(view(address, nbytes), peer)

        self._group.append((stream, start, nbytes if verb == "Irecv" else None))

    def ncclGroupEnd(self):
        def run():
            for request, (_, _, expected) in zip([start() for _, start, _ in group], group):
                request.Wait(status := MPI.Status())
                require(expected in (None, status.Get_count()), "a receive of another size than its send")

        group, self._group = self._group, None
        if group:
            group[0][0].enqueue(run)
