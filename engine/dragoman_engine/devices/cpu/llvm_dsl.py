"""A tracing DSL for the CPU kernels: running a kernel's Python code emits LLVM IR.

As in Triton, the Python code runs once, at trace time. A Python `if` or `range` is evaluated then,
which specializes and unrolls the kernel. `emit_if`, `emit_range` and `emit_while` create the
branches and loops of the machine code.
"""

import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from itertools import count

import torch

LANES = 16
"""The number of elements in a vector. LLVM splits a vector over narrower registers if it must."""
INT, FLOAT = "i64", "float"
FLOAT_VECTOR, I32_VECTOR, I16_VECTOR = (
    f"<{LANES} x {element_type}>" for element_type in ("float", "i32", "i16")
)
_STORAGE_TYPES = {torch.float32: FLOAT, torch.bfloat16: "i16", torch.int32: "i32", torch.int64: INT}


@dataclass
class Trace:
    """The LLVM IR of the function that is being traced."""

    declarations: set[str] = field(default_factory=set)
    allocas: list[str] = field(default_factory=list)
    body: list[str] = field(default_factory=list)
    unique_names: Iterator[str] = field(
        default_factory=lambda: (f"v{number}" for number in count())
    )


CURRENT_TRACE: ContextVar[Trace] = ContextVar("trace")


def _make_operator(
    int_opcode: str, float_opcode: str, *, is_comparison: bool = False
) -> Callable[[Value, Operand], Value]:
    def emit_operator(left: Value, right: Operand) -> Value:
        if isinstance(right, Value) and right.type == FLOAT_VECTOR:
            left = broadcast(left, FLOAT_VECTOR)
        opcode = float_opcode if FLOAT in left.type else int_opcode
        boolean_type = f"<{LANES} x i1>" if left.type.startswith("<") else "i1"
        result_type = boolean_type if is_comparison else left.type
        return emit_value(result_type, f"{opcode} {left}, {broadcast(right, left.type).name}")

    return emit_operator


@dataclass(frozen=True, slots=True)
class Value:
    """A scalar or vector SSA value. `//` and `%` are unsigned: operands must not be negative."""

    type: str
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    __add__ = __radd__ = _make_operator("add", "fadd")
    __sub__ = _make_operator("sub", "fsub")
    __mul__ = __rmul__ = _make_operator("mul", "fmul")
    __truediv__ = _make_operator("", "fdiv")
    __floordiv__ = _make_operator("udiv", "")
    __mod__ = _make_operator("urem", "")
    __and__ = _make_operator("and", "")
    __lshift__ = _make_operator("shl", "")
    __rshift__ = _make_operator("lshr", "")
    __lt__ = _make_operator("icmp slt", "fcmp olt", is_comparison=True)
    __gt__ = _make_operator("icmp sgt", "fcmp ogt", is_comparison=True)

    def cast_to(self, type: str, opcode: str = "bitcast") -> Value:
        return self if type == self.type else emit_value(type, f"{opcode} {self} to {type}")


Operand = Value | float
Index = Value | int


@dataclass(frozen=True, slots=True)
class Pointer:
    """A pointer into a tensor. Offsets are in elements, and indexing accesses one scalar."""

    name: str
    dtype: torch.dtype
    stride: int = 1
    """The stride of the tensor's first dimension."""

    def __str__(self) -> str:
        return f"ptr {self.name}"

    def __add__(self, offset: Index) -> Pointer:
        element_type = _STORAGE_TYPES[self.dtype]
        instruction = f"getelementptr {element_type}, {self}, {broadcast(offset, INT)}"
        return replace(self, name=emit_value("ptr", instruction).name)

    def get_row(self, index: Index) -> Pointer:
        return self + index * self.stride

    def __getitem__(self, offset: Index) -> Value:
        value = (self + offset).load_raw(_STORAGE_TYPES[self.dtype])
        return value if self.dtype.is_floating_point else value.cast_to(INT, "sext")

    def __setitem__(self, offset: Index, value: Value) -> None:
        (self + offset).store_raw(value)

    def load_raw(self, type: str) -> Value:
        """Load a value of the LLVM type `type`, without conversion."""
        return emit_value(type, f"load {type}, {self}, align 2")

    def store_raw(self, value: Value) -> None:
        append_instruction(f"store {value}, {self}, align 2")

    def load_vector(self, offset: Index = 0) -> Value:
        """Load LANES elements as float32, widening them if they are bfloat16."""
        if self.dtype == torch.float32:
            return (self + offset).load_raw(FLOAT_VECTOR)
        bits = (self + offset).load_raw(I16_VECTOR).cast_to(I32_VECTOR, "zext")
        return (bits << 16).cast_to(FLOAT_VECTOR)

    def store_vector(self, offset: Index, vector: Value) -> None:
        """Store a float32 vector, rounding it if the tensor is bfloat16."""
        self[offset] = self._round_to_dtype(vector)

    def scatter_vector(self, offsets: list[Index], vector: Value) -> None:
        """Store lane i of `vector` at `offsets[i]`."""
        vector, element_type = self._round_to_dtype(vector), _STORAGE_TYPES[self.dtype]
        for lane, offset in enumerate(offsets):
            self[offset] = emit_value(element_type, f"extractelement {vector}, i32 {lane}")

    def prefetch_line(self) -> None:
        """Prefetch one cache line into L2. A prefetch cannot fault, so any address is valid."""
        # The constants select a read (0), locality 2 of 3, and the data cache (1).
        emit_call("void", "llvm.prefetch.p0", self, "i32 0", "i32 2", "i32 1")

    def _round_to_dtype(self, vector: Value) -> Value:
        if self.dtype == torch.float32:
            return vector
        # Round to nearest even. LLVM's own conversion calls a library function on CPUs that lack
        # the instruction.
        bits = vector.cast_to(I32_VECTOR)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).cast_to(I16_VECTOR, "trunc")


class Variable:
    """A mutable, loop-carried value: a stack slot that LLVM promotes to a register."""

    def __init__(self, initial: Value) -> None:
        self._type, self._slot = initial.type, allocate_stack(LANES, torch.float32)
        self.value = initial

    @property
    def value(self) -> Value:
        return self._slot.load_raw(self._type)

    @value.setter
    def value(self, value: Value) -> None:
        self._slot.store_raw(value)


def append_instruction(instruction: str) -> None:
    CURRENT_TRACE.get().body.append(instruction)


def emit_value(type: str, instruction: str) -> Value:
    """Append `instruction`, and return its result, which has the LLVM type `type`."""
    name = f"%{next(CURRENT_TRACE.get().unique_names)}"
    append_instruction(instruction if type == "void" else f"{name} = {instruction}")
    return Value(type, name)


def emit_call(return_type: str, function: str, *arguments: Value | Pointer | str) -> Value:
    """Declare and call `function`. A string argument is a typed constant, such as `i32 0`."""
    types = ", ".join(str(argument).rpartition(" ")[0] for argument in arguments)
    CURRENT_TRACE.get().declarations.add(f"declare {return_type} @{function}({types})")
    argument_list = ", ".join(map(str, arguments))
    return emit_value(return_type, f"call {return_type} @{function}({argument_list})")


def allocate_stack(row_count: int, dtype: torch.dtype, width: int = 1) -> Pointer:
    """Return an uninitialized [row_count, width] array on the thread's stack."""
    trace = CURRENT_TRACE.get()
    name = f"%{next(trace.unique_names)}"
    array_type = f"[{row_count * width} x {_STORAGE_TYPES[dtype]}]"
    trace.allocas.append(f"{name} = alloca {array_type}, align 64")
    return Pointer(name, dtype, width)


def broadcast(operand: Operand, type: str) -> Value:
    """Return `operand` as a Value of `type`. For a vector type, a scalar fills every lane."""
    if isinstance(operand, Value) and operand.type == type:
        return operand
    if not type.startswith("<"):
        assert not isinstance(operand, Value), f"{operand} is not {type}"
        if type != FLOAT:
            return Value(type, str(operand))
        # LLVM IR writes a float constant as the bits of the double with the same value.
        return Value(type, "0x" + struct.pack(">d", torch.tensor(float(operand)).item()).hex())
    scalar = broadcast(operand, FLOAT if type == FLOAT_VECTOR else "i32")
    vector = emit_value(type, f"insertelement {type} poison, {scalar}, i32 0")
    return emit_value(type, f"shufflevector {vector}, {type} poison, {I32_VECTOR} zeroinitializer")


def emit_range(start: Index, end: Index, step: int = 1) -> Iterator[Value]:
    """Emit a loop over `range(start, end, step)`. Yields once, to trace the loop body."""
    index = Variable(broadcast(start, INT))
    for current in emit_while(lambda: index.value, end):
        yield current
        index.value = current + step


def emit_while(emit_next: Callable[[], Value], end: Index) -> Iterator[Value]:
    """Emit a loop that runs while `emit_next() < end`. Yields that value once, like emit_range."""
    header_label = next(CURRENT_TRACE.get().unique_names)
    append_instruction(f"br label %{header_label}\n{header_label}:")
    with emit_if((current := emit_next()) < end, successor_label=header_label):
        yield current


@contextmanager
def emit_if(condition: Value, successor_label: str | None = None) -> Iterator[None]:
    """Emit the `with` body as a conditional block, which ends by jumping to `successor_label`."""
    names = CURRENT_TRACE.get().unique_names
    body_label, exit_label = next(names), next(names)
    append_instruction(f"br {condition}, label %{body_label}, label %{exit_label}\n{body_label}:")
    yield
    append_instruction(f"br label %{successor_label or exit_label}\n{exit_label}:")


# The elementwise functions have their names in NumPy, Triton or C.


def where(condition: Value, if_true: Value, if_false: Operand) -> Value:
    result_type = if_true.type
    instruction = f"select {condition}, {if_true}, {broadcast(if_false, result_type)}"
    return emit_value(result_type, instruction)


def minimum(left: Value, right: Operand) -> Value:
    return where(left < right, left, right)


def maximum(left: Value, right: Operand) -> Value:
    return where(left > right, left, right)


def fma(left: Value, right: Operand, addend: Operand) -> Value:
    operands = (broadcast(operand, FLOAT_VECTOR) for operand in (left, right, addend))
    return emit_call(FLOAT_VECTOR, f"llvm.fmuladd.v{LANES}f32", *operands)


def rsqrt(vector: Value) -> Value:
    return broadcast(1, FLOAT_VECTOR) / emit_call(FLOAT_VECTOR, f"llvm.sqrt.v{LANES}f32", vector)


def exp2(exponent: Value) -> Value:
    """Return 2 ** exponent by range reduction and a polynomial, with relative error below 2e-7.

    The result is exactly 0 for exponents of -100 or less, which avoids slow subnormal numbers.
    """
    clamped = minimum(maximum(exponent, -100), 100)
    shifted = clamped + 1.5 * 2**23  # Rounds to an integer, which ends up in the low bits.
    fraction = clamped - (shifted - 1.5 * 2**23)
    # Approximate 2 ** fraction on [-0.5, 0.5] by Horner's method.
    polynomial = broadcast(1.535336e-4, FLOAT_VECTOR)
    for coefficient in 1.339887e-3, 9.618437e-3, 5.550332e-2, 0.2402265, 0.6931472, 1.0:
        polynomial = fma(polynomial, fraction, coefficient)
    is_in_range = exponent > -100
    # Multiply by 2 ** integer, by adding the integer to the exponent field, which starts at bit 23.
    bits = polynomial.cast_to(I32_VECTOR) + (shifted.cast_to(I32_VECTOR) << 23)
    return where(is_in_range, bits.cast_to(FLOAT_VECTOR), 0)


def reduce_lanes(vector: Value, combine: Callable[[Value, Value], Value] = Value.__add__) -> Value:
    """Combine all lanes by a butterfly reduction, which leaves the result in every lane."""
    for bit in range(LANES.bit_length() - 1):
        shuffle_mask = ", ".join(f"i32 {lane ^ 1 << bit}" for lane in range(LANES))
        instruction = f"shufflevector {vector}, {vector}, {I32_VECTOR} <{shuffle_mask}>"
        vector = combine(vector, emit_value(FLOAT_VECTOR, instruction))
    return vector
