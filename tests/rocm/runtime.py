"""The stand-in's behaviour: two devices whose streams do nothing until something waits for them.

So a launch on the wrong stream, or memory that is reused too soon, gives a wrong result here too.
"""

import atexit
import ctypes
import inspect
import json
import re
import sys
import threading
import traceback
from collections import deque
from ctypes import c_char_p, c_int, c_long
from dataclasses import dataclass, field
from itertools import count

import numpy as np

from tests.arrays import BF16, F16, F32, F64
from tests.compilers.targets import CARDS
from tests.compilers.toolchains import HIPRTC
from tests.emulator.driver import load_kernel
from tests.emulator.memory import ARENA_ADDRESS, ARENA_BYTES, HOST, arena
from tests.rocm.build import libraries

DEVICES = 2
_PER_THREAD, _NON_BLOCKING = 2, 1
_OUT_OF_MEMORY, _NOT_READY, _UNKNOWN = 2, 600, 999
_BLAS_TYPES = {0: F32, 1: F64, 2: F16, 14: BF16}


class _Card(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("architecture", c_char_p), ("figures", c_int * 3))


@dataclass(eq=False)
class _Stream:
    device: int
    is_blocking: bool = True
    queue: deque = field(default_factory=deque)
    graph: list | None = None

    def finish(self, mark=None):
        while self.queue and (mark is None or mark in self.queue):
            self.queue.popleft()()


def _put(address, value, kind=c_long):
    kind.from_address(address).value = value


def _int(argument):
    """The upper half of a register that holds an int is arbitrary."""
    return c_int(argument).value


class Runtime:
    """Each public method is the function of that name. It returns a status, or None for success."""

    def __init__(self, arch):
        self.arch, self.card = arch, CARDS[arch]
        self.compiled = []
        """The options of each source that has gone through AMD's compiler."""
        self._objects, self._handles, self._memory = {}, count(0x1000, 8), {}
        self._defaults, self._thread, self._lock = {}, threading.local(), threading.RLock()

    def install(self):
        runtime, *_ = (ctypes.CDLL(path, ctypes.RTLD_GLOBAL) for path in libraries())
        figures = (self.card.wave, self.card.multiprocessors, 9 if self.card.wave == 64 else 11)
        self._card = _Card(self.card.name.encode(), self.arch.encode(), figures)
        ctypes.memmove(
            ctypes.addressof(_Card.in_dll(runtime, "card")),
            ctypes.byref(self._card),
            ctypes.sizeof(_Card),
        )
        self._callback = ctypes.CFUNCTYPE(c_int, c_char_p, ctypes.POINTER(c_long))(self._serve)
        serve = ctypes.c_void_p.in_dll(runtime, "serve")
        serve.value = ctypes.cast(self._callback, ctypes.c_void_p).value
        atexit.register(setattr, serve, "value", None)

    def _serve(self, name, arguments):
        try:
            method = getattr(self, name.decode())
            with self._lock:
                return method(*arguments[: len(inspect.signature(method).parameters)]) or 0
        except MemoryError:
            return _OUT_OF_MEMORY
        except BaseException:
            print(
                f"{name.decode()} failed on the stand-in:", traceback.format_exc(), file=sys.stderr
            )
            return _UNKNOWN

    def _new(self, address, thing):
        self._objects[handle := next(self._handles)] = thing
        _put(address, handle)

    def _nothing(self):
        pass

    hipStreamDestroy = hipEventDestroy = hipModuleUnload = hiprtcDestroyProgram = _nothing
    hipGraphDestroy = hipGraphExecDestroy = hipGetLastError = hipblasDestroy = _nothing

    # Devices

    @property
    def _device(self):
        return getattr(self._thread, "device", 0)

    def hipGetDeviceCount(self, result):
        _put(result, DEVICES, c_int)

    def hipGetDevice(self, result):
        _put(result, self._device, c_int)

    def hipSetDevice(self, device):
        self._thread.device = range(DEVICES)[_int(device)]

    def hipRuntimeGetVersion(self, result):
        _put(result, 70051831, c_int)

    hipDriverGetVersion = hipRuntimeGetVersion

    def hipDeviceSynchronize(self):
        for stream in self._streams():
            stream.finish()

    # Memory

    def _allocate(self, result, nbytes, device):
        allocation = arena().allocate(nbytes, device)
        self._memory[allocation.ptr] = allocation
        ctypes.memset(allocation.ptr, 0xFF, nbytes)
        _put(result, allocation.ptr)

    def hipMalloc(self, result, nbytes):
        self._allocate(result, nbytes, self._device)

    def hipHostMalloc(self, result, nbytes):
        self._allocate(result, nbytes, HOST)

    def hipFree(self, address):
        self.hipDeviceSynchronize()
        self._memory.pop(address, None)

    hipHostFree = hipFree

    def hipMemGetInfo(self, free, total):
        _put(free, ARENA_BYTES - sum(x.size for x in self._memory.values()))
        _put(total, ARENA_BYTES)

    def device_of(self, result, address):
        own = (x.device_id for x in self._memory.values() if 0 <= address - x.ptr < x.size)
        _put(result, next(own, HOST), c_int)

    def hipMemcpyAsync(self, target, source, nbytes, kind, stream):
        def is_pageable(address):
            return not 0 <= address - ARENA_ADDRESS < ARENA_BYTES

        if is_pageable(source):
            source = ctypes.string_at(source, nbytes)
        self._enqueue(stream, lambda: ctypes.memmove(target, source, nbytes))
        if is_pageable(target):
            self.hipStreamSynchronize(stream)

    def hipMemcpy(self, target, source, nbytes):
        self.hipMemcpyAsync(target, source, nbytes, None, 0)
        self.hipStreamSynchronize(0)

    # Streams, events and graphs

    def _streams(self):
        every = (*self._objects.values(), *self._defaults.values())
        return [x for x in every if isinstance(x, _Stream) and x.device == self._device]

    def _stream(self, handle):
        if handle > _PER_THREAD:
            return self._objects[handle]
        key = (self._device, handle == _PER_THREAD and threading.get_ident())
        return self._defaults.setdefault(key, _Stream(self._device))

    def _enqueue(self, handle, work):
        stream = self._stream(handle)
        if stream.graph is not None:
            stream.graph.append(work)
            return
        # The legacy stream and the blocking ones wait for each other.
        legacy = self._stream(0)
        for other in self._streams() if stream is legacy else [legacy] * stream.is_blocking:
            if other.is_blocking and other is not stream:
                other.finish()
        stream.queue.append(work)

    def hipStreamCreateWithFlags(self, result, flags):
        self._new(result, _Stream(self._device, not _int(flags) & _NON_BLOCKING))

    hipStreamCreateWithPriority = hipStreamCreateWithFlags

    def hipStreamCreate(self, result):
        self.hipStreamCreateWithFlags(result, 0)

    def hipStreamSynchronize(self, stream):
        assert self._stream(stream).graph is None, "a wait during a capture"
        self._stream(stream).finish()

    def hipStreamQuery(self, stream):
        return _NOT_READY * bool(self._stream(stream).queue)

    def hipEventCreateWithFlags(self, result):
        self._new(result, None)

    def hipEventRecord(self, event, stream):
        self._objects[event] = _, mark = self._stream(stream), lambda: None
        self._enqueue(stream, mark)

    def hipEventQuery(self, event):
        stream, mark = self._objects[event]
        return _NOT_READY * (mark in stream.queue)

    def hipEventSynchronize(self, event):
        stream, mark = self._objects[event]
        stream.finish(mark)

    def hipStreamWaitEvent(self, stream, event):
        other, mark = self._objects[event]
        self._enqueue(stream, lambda: other.finish(mark))

    def hipStreamBeginCapture(self, stream):
        self._stream(stream).graph = []

    def hipStreamIsCapturing(self, stream, result):
        _put(result, self._stream(stream).graph is not None, c_int)

    def hipStreamEndCapture(self, stream, result):
        self._new(result, self._stream(stream).graph)
        self._stream(stream).graph = None

    def hipGraphInstantiate(self, result, graph):
        self._new(result, self._objects[graph])

    def hipGraphLaunch(self, graph, stream):
        for work in self._objects[graph]:
            self._enqueue(stream, work)

    # Compiling and launching

    def hiprtcVersion(self, major, minor):
        _put(major, 9, c_int)
        _put(minor, 0, c_int)

    def hiprtcCreateProgram(self, result, source):
        self._new(result, {"code": ctypes.string_at(source).decode()})

    def hiprtcCompileProgram(self, program, count, options):
        own = self._objects[program]
        own["options"] = [x.decode() for x in (c_char_p * _int(count)).from_address(options)]
        HIPRTC.compile(own["code"], self.arch, tuple(own["options"]))
        self.compiled.append(own["options"])

    def _binary(self, program):
        """The source itself stands for the code object, which the emulator could not run."""
        return json.dumps(self._objects[program]).encode() + b"\0\0"

    def hiprtcGetCodeSize(self, program, result):
        _put(result, len(self._binary(program)))

    def hiprtcGetCode(self, program, result):
        ctypes.memmove(result, binary := self._binary(program), len(binary))

    def hipModuleLoadData(self, result, image):
        self._new(result, (json.loads(ctypes.string_at(image)), self._device))

    def hipModuleGetFunction(self, result, module, name):
        program, device = self._objects[module]
        options = [x for x in program["options"] if re.match("--std|-D", x)]
        self._new(
            result,
            load_kernel(
                program["code"], ctypes.string_at(name).decode(), options, self.card, device
            ),
        )

    def hipModuleLaunchKernel(self, function, gx, gy, gz, bx, by, bz, shared, stream, parameters):
        gx, gy, gz, bx, by, bz, shared = map(_int, (gx, gy, gz, bx, by, bz, shared))
        assert (gy, gz, bz, self._stream(stream).device) == (1, 1, 1, self._device)
        pointers = (ctypes.c_void_p * 2).from_address(parameters)
        self._enqueue(stream, self._objects[function](gx, (bx, by), pointers, shared, self._device))

    # BLAS

    def hipblasCreate(self, result):
        self._new(result, 0)

    def hipblasSetStream(self, handle, stream):
        self._objects[handle] = stream

    def hipblasGemmEx(
        self,
        handle,
        op_a,
        op_b,
        m,
        n,
        k,
        alpha,
        a,
        type_a,
        lda,
        b,
        type_b,
        ldb,
        beta,
        c,
        type_c,
        ldc,
        compute,
        algorithm,
    ):
        def matrix(address, kind, step, shape, operation=111):
            dtype, is_turned = _BLAS_TYPES[_int(kind)], {111: False, 112: True}[_int(operation)]
            rows, columns = map(_int, shape[::-1] if is_turned else shape)
            assert _int(step) >= rows
            strides = (dtype.itemsize, _int(step) * dtype.itemsize)
            stored = np.ndarray(
                (rows, columns), dtype, arena().bytes, address - ARENA_ADDRESS, strides
            )
            return stored.T if is_turned else stored

        assert _int(algorithm) == 160
        real = {2: ctypes.c_float, 7: ctypes.c_double}[_int(compute)]
        left, right = matrix(a, type_a, lda, (m, k), op_a), matrix(b, type_b, ldb, (k, n), op_b)
        out, (scale, keeps) = (
            matrix(c, type_c, ldc, (m, n)),
            (real.from_address(x).value for x in (alpha, beta)),
        )

        def multiply():
            out[...] = scale * left.astype(F64) @ right.astype(F64) + (
                out.astype(F64) if keeps else 0
            )

        self._enqueue(self._objects[handle], multiply)
