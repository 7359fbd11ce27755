"""JIT-compile the CPU kernels, and replay a recorded list of calls in one OpenMP parallel region.

This is the CPU analogue of a CUDA graph. A forward pass has about 250 kernel calls. If Python made
them one by one, each call would wake the thread pool and reacquire the GIL.
"""

import ctypes
from array import array
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import llvmlite.binding as llvm
import torch
from torch import Tensor

from dragoman_engine.devices.cpu.llvm_dsl import (
    CURRENT_TRACE,
    INT,
    Index,
    Pointer,
    Trace,
    Value,
    Variable,
    append_instruction,
    broadcast,
    emit_call,
    emit_value,
    emit_while,
)

# Resolving symbols through PyTorch's library finds its OpenMP runtime, so both share a thread pool.
_OPENMP = ctypes.CDLL(torch._C.__file__)
HAS_GNU_OPENMP = hasattr(_OPENMP, "GOMP_parallel")

_Kernel = Callable[..., None]
"""Takes a ThreadContext, then a Pointer for each tensor. Other arguments are compiled in."""
_execution_engines: list[Any] = []  # LLVM frees machine code together with its execution engine.


@dataclass(frozen=True, slots=True)
class ThreadContext:
    """Divides a kernel's tasks among threads. Every thread runs the same code (SPMD)."""

    thread_index: Value
    thread_count: Value
    _task_counter: Pointer

    def get_task_range(self, task_count: Index) -> tuple[Value, Value]:
        """Return this thread's (start, end) under static scheduling, for tasks of equal cost."""
        return (
            self.thread_index * task_count // self.thread_count,
            (self.thread_index + 1) * task_count // self.thread_count,
        )

    def claim_tasks(self, task_count: Index) -> Iterator[Value]:
        """Emit a dynamically scheduled loop, in which an idle thread claims the next task."""
        fetch_and_add = f"atomicrmw add {self._task_counter}, i64 1 monotonic"
        return emit_while(lambda: emit_value(INT, fetch_and_add), task_count)


class KernelGraph:
    """A recorded sequence of kernel calls on fixed tensors, with a barrier after each call."""

    def __init__(self, thread_count: int) -> None:
        self._thread_count = thread_count
        self._tensors: list[Tensor] = []  # Keeps the recorded addresses valid.
        # The total length, then a record for each call:
        # [record length, kernel address, task counter, *tensor addresses].
        self._words = array("q", [1])

    def add_call(self, kernel: _Kernel, *arguments: Tensor | Hashable) -> None:
        """Record a call, compiling `kernel` if these dtypes, strides and constants are new."""
        tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
        signature = tuple(
            Pointer("", argument.dtype, argument.stride(0))
            if isinstance(argument, Tensor)
            else argument
            for argument in arguments
        )
        self._tensors += tensors
        self._words.extend([3 + len(tensors), _compile_kernel(kernel, signature), 0])
        self._words.extend(tensor.data_ptr() for tensor in tensors)
        self._words[0] = len(self._words)

    def run(self) -> None:
        dispatcher = ctypes.c_void_p(_compile_dispatcher())
        words = ctypes.c_void_p(self._words.buffer_info()[0])
        _OPENMP.GOMP_parallel(dispatcher, words, self._thread_count, 0)


@cache
def _compile_dispatcher() -> int:
    """Return the address of the function with which each thread runs a KernelGraph's records."""

    def emit_dispatcher(words: Pointer) -> None:
        offset = Variable(broadcast(1, INT))
        for record in emit_while(lambda: offset.value, words[0]):
            kernel = words[record + 1].cast_to("ptr", "inttoptr")
            append_instruction(f"call void {kernel.name}({words + record + 2})")
            emit_call("void", "GOMP_barrier")
            words[record + 2] = broadcast(0, INT)  # Resets the task counter for the next run.
            offset.value = record + words[record]

    return _compile_function(emit_dispatcher)


@cache
def _compile_kernel(kernel: _Kernel, signature: tuple[Hashable, ...]) -> int:
    """Return the address of a function that takes [task counter, *tensor addresses]."""

    def emit_entry_point(words: Pointer) -> None:
        word_indices = iter(range(1, len(signature) + 1))

        def bind_pointer(parameter: Pointer) -> Pointer:
            address = words[next(word_indices)].cast_to("ptr", "inttoptr")
            return Pointer(address.name, parameter.dtype, parameter.stride)

        thread_index = emit_call("i32", "omp_get_thread_num").cast_to(INT, "sext")
        thread_count = emit_call("i32", "omp_get_num_threads").cast_to(INT, "sext")
        arguments = (
            bind_pointer(parameter) if isinstance(parameter, Pointer) else parameter
            for parameter in signature
        )
        kernel(ThreadContext(thread_index, thread_count, words), *arguments)

    return _compile_function(emit_entry_point)


def _compile_function(emit_body: Callable[[Pointer], None]) -> int:
    """Trace and compile a C function that takes an array of int64, and return its address."""
    CURRENT_TRACE.set(trace := Trace())
    emit_body(Pointer("%words", torch.int64))
    # Without these attributes, LLVM splits 512-bit vectors on some CPUs, and replaces loops with
    # library calls.
    header = 'define void @kernel(ptr %words) "min-legal-vector-width"="512" "no-builtins" {'
    lines = *trace.declarations, header, *trace.allocas, *trace.body, "ret void }"
    module, machine = llvm.parse_assembly("\n".join(lines)), _create_host_machine()
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    tuning = llvm.create_pipeline_tuning_options(speed_level=1)
    # The kernels are already unrolled and vectorized.
    tuning.loop_unrolling = tuning.loop_vectorization = False
    pass_builder = llvm.create_pass_builder(machine, tuning)
    pass_builder.getModulePassManager().run(module, pass_builder)
    _execution_engines.append(engine := llvm.create_mcjit_compiler(module, machine))
    engine.finalize_object()
    return int(engine.get_function_address("kernel"))


def _create_host_machine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    for name in "GOMP_barrier", "omp_get_thread_num", "omp_get_num_threads":
        llvm.add_symbol(name, ctypes.cast(_OPENMP[name], ctypes.c_void_p).value)
    return llvm.Target.from_default_triple().create_target_machine(
        cpu=llvm.get_host_cpu_name(), features=llvm.get_host_cpu_features().flatten(), jit=True
    )
