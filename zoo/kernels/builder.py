"""A small embedded language for vector loops, which LLVM compiles for the host CPU.

A kernel is described by an `emit` function that runs once, at compile time. Arithmetic on a `Value` and loops over
`KernelBuilder.serial_range` emit instructions. Ordinary Python loops and conditions are evaluated while emitting,
so they unroll and specialize the kernel.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest
from typing import Any

from llvmlite import ir

from zoo.kernels.target import Target

F16 = ir.HalfType()
F32 = ir.FloatType()
I8 = ir.IntType(8)
I16 = ir.IntType(16)
I32 = ir.IntType(32)
I64 = ir.IntType(64)
CACHE_LINE_BYTES = 64

type ElementType = Any  # One of the llvmlite types above.
type Operand = Value | int | float


def _define_operator(integer_instruction: str, float_instruction: str = "") -> Callable[[Value, Operand], Value]:
    def apply_operator(self: Value, other: Operand) -> Value:
        operands = self.llvm_value, self.coerce_operand(other).llvm_value
        if self.element_type == F32:  # `contract` allows fused multiply-add.
            return Value(self.builder, getattr(self.builder.ir, float_instruction)(*operands, flags=["contract"]))
        return Value(self.builder, getattr(self.builder.ir, integer_instruction)(*operands))

    return apply_operator


class Value:
    """A scalar or a vector in a register. A scalar operand is broadcast to the lanes of a vector."""

    def __init__(self, builder: KernelBuilder, llvm_value: Any) -> None:
        self.builder = builder
        self.llvm_value = llvm_value
        self.lanes: int = getattr(llvm_value.type, "count", 0)  # 0 for a scalar.
        self.element_type = getattr(llvm_value.type, "element", llvm_value.type)

    __add__ = _define_operator("add", "fadd")
    __sub__ = _define_operator("sub", "fsub")
    __mul__ = _define_operator("mul", "fmul")
    __truediv__ = _define_operator("", "fdiv")
    __floordiv__ = _define_operator("sdiv")
    __mod__ = _define_operator("srem")
    __and__ = _define_operator("and_")
    __lshift__ = _define_operator("shl")
    __rshift__ = _define_operator("lshr")

    def coerce_operand(self, other: Operand) -> Value:
        """Return `other` with this value's element type and lane count."""
        if not isinstance(other, Value):
            other = self.builder.create_constant(other, self.element_type)
        return other.broadcast_to(self.lanes) if self.lanes and not other.lanes else other

    def broadcast_to(self, lanes: int) -> Value:
        single_lane = self.builder.ir.insert_element(ir.VectorType(self.element_type, 1)(None), self.llvm_value, I32(0))
        return Value(self.builder, single_lane).shuffle_lanes([0] * lanes)

    def shuffle_lanes(self, indices: Sequence[int], second: Value | None = None) -> Value:
        """Return the lanes at `indices` of this vector followed by `second`."""
        mask = ir.VectorType(I32, len(indices))(list(indices))
        return Value(self.builder, self.builder.ir.shuffle_vector(self.llvm_value, (second or self).llvm_value, mask))

    def convert_to(self, element_type: ElementType) -> Value:
        """Return the same numbers in another type. Integers are signed, and floats are truncated toward zero."""
        is_widening = _count_bits(element_type) > _count_bits(self.element_type)
        if self.element_type in (F16, F32):
            instruction = "fpext" if element_type == F32 else "fptosi"
        elif element_type == F32:
            instruction = "sitofp"
        else:
            instruction = "sext" if is_widening else "trunc"
        convert = getattr(self.builder.ir, instruction)
        return Value(self.builder, convert(self.llvm_value, _get_llvm_type(element_type, self.lanes)))

    def bitcast_to(self, element_type: ElementType) -> Value:
        """Return the same bits as another type, with as many lanes as they fill."""
        lanes = self.lanes * _count_bits(self.element_type) // _count_bits(element_type)
        return Value(self.builder, self.builder.ir.bitcast(self.llvm_value, _get_llvm_type(element_type, lanes)))

    def select_less_than(self, limit: Operand, if_true: Value, if_false: Operand) -> Value:
        """Return `if_true` in the lanes where this value is below `limit`, and `if_false` in the others."""
        compare = self.builder.ir.fcmp_ordered if self.element_type == F32 else self.builder.ir.icmp_signed
        condition = compare("<", self.llvm_value, self.coerce_operand(limit).llvm_value)
        selected = self.builder.ir.select(condition, if_true.llvm_value, if_true.coerce_operand(if_false).llvm_value)
        return Value(self.builder, selected)

    def clamp_max(self, limit: Operand) -> Value:
        return self.select_less_than(limit, self, limit)

    def clamp_min(self, limit: Operand) -> Value:
        return self.select_less_than(limit, self.coerce_operand(limit), self)

    def round_to_integer(self) -> Value:
        return self.builder.call_function(f"llvm.rint.v{self.lanes}f32", self.llvm_value.type, self)

    def sum_lanes(self) -> Value:
        return self._reduce_lanes(Value.__add__)

    def find_max_lane(self) -> Value:
        return self._reduce_lanes(Value.clamp_min)

    def _reduce_lanes(self, combine: Callable[[Value, Value], Value]) -> Value:
        if self.lanes == 1:
            return Value(self.builder, self.builder.ir.extract_element(self.llvm_value, I32(0)))
        middle = self.lanes // 2
        low_half = self.shuffle_lanes(range(middle))
        high_half = self.shuffle_lanes(range(middle, self.lanes))
        return combine(low_half, high_half)._reduce_lanes(combine)


class Pointer:
    """An address and an element type. As in C, `pointer + n` advances by n elements."""

    def __init__(self, address: Value, element_type: ElementType) -> None:
        self.builder = address.builder
        self.address = address
        self.element_type = element_type

    def __add__(self, count: Operand) -> Pointer:
        byte_offset = self.address.coerce_operand(count) * (_count_bits(self.element_type) // 8)
        return Pointer(self.address + byte_offset, self.element_type)

    def __getitem__(self, index: Operand) -> Value:
        return self.load_vector(index, lanes=0)

    def __setitem__(self, index: Operand, value: Value) -> None:
        """Store a scalar at `index`, or a vector from `index` on."""
        self.builder.ir.store(value.llvm_value, self._get_element_pointer(index).llvm_value, align=1)

    def load_vector(self, index: Operand, lanes: int) -> Value:
        pointer = self._get_element_pointer(index).llvm_value
        return Value(self.builder, self.builder.ir.load(pointer, typ=_get_llvm_type(self.element_type, lanes), align=1))

    def prefetch_line(self, index: Operand, *, is_reused: bool) -> None:
        """Request a cache line early. The address may lie outside the allocation."""
        # For data that is read once, locality 0 (non-temporal) is slightly faster on AMD. It halves the speed on Intel.
        locality = 0 if self.builder.target.is_amd and not is_reused else 3
        for_reading, as_data = 0, 1
        hints = [self.builder.create_constant(hint, I32) for hint in (for_reading, locality, as_data)]
        self.builder.call_function("llvm.prefetch.p0", ir.VoidType(), self._get_element_pointer(index), *hints)

    def _get_element_pointer(self, index: Operand) -> Value:
        base = self.builder.ir.inttoptr(self.address.llvm_value, ir.PointerType())
        offset = self.address.coerce_operand(index).llvm_value
        return Value(self.builder, self.builder.ir.gep(base, [offset], source_etype=self.element_type))


class Variable:
    """A value that changes between loop iterations. LLVM keeps it in a register."""

    def __init__(self, initial_value: Value) -> None:
        self.builder = initial_value.builder
        with self.builder.ir.goto_entry_block():
            self._stack_slot = self.builder.ir.alloca(initial_value.llvm_value.type)
        self.value = initial_value

    @property
    def value(self) -> Value:
        return Value(self.builder, self.builder.ir.load(self._stack_slot))

    @value.setter
    def value(self, new_value: Value) -> None:
        self.builder.ir.store(new_value.llvm_value, self._stack_slot)


class KernelBuilder:
    """Emits one function. Every thread runs all of it, and `parallel_range` divides the work among them."""

    def __init__(self, function: Any, target: Target) -> None:
        self.ir = ir.IRBuilder(function.append_basic_block())
        self.target = target
        self._allocations: list[Value] = []

    def create_constant(self, number: float | list[int] | list[float], element_type: ElementType = I64) -> Value:
        """Return a scalar, or a vector if `number` is a list."""
        lanes = len(number) if isinstance(number, list) else 0
        return Value(self, _get_llvm_type(element_type, lanes)(number))

    def create_accumulator(self, lanes: int, initial_value: float = 0.0, element_type: ElementType = F32) -> Variable:
        return Variable(self.create_constant([initial_value] * lanes, element_type))

    def serial_range(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
        """Emit a loop. The body of the Python `for` statement runs once, and emits the loop's body."""
        counter = Variable(self.create_constant(0).coerce_operand(start))
        header, body, end = (self.ir.append_basic_block() for _ in range(3))
        self.ir.branch(header)

        self.ir.position_at_end(header)
        index = counter.value
        is_in_range = self.ir.icmp_signed("<", index.llvm_value, index.coerce_operand(stop).llvm_value)
        self.ir.cbranch(is_in_range, body, end)

        self.ir.position_at_end(body)
        yield index
        counter.value = index + step
        self.ir.branch(header)
        self.ir.position_at_end(end)

    def parallel_range(self, count: Value) -> Iterator[Value]:
        """Emit a loop over the running thread's contiguous part of `range(count)`."""
        return self.serial_range(*self.get_thread_range(count))

    def get_thread_range(self, count: Value) -> tuple[Value, Value]:
        """Return the start and the end of the running thread's part of `range(count)`."""
        thread_index = self.get_thread_index()
        thread_count = self.get_thread_count()
        return count * thread_index // thread_count, count * (thread_index + 1) // thread_count

    def if_positive(self, condition: Value) -> Any:
        """Return a context manager whose body runs only if `condition` is above zero."""
        return self.ir.if_then(self.ir.icmp_signed(">", condition.llvm_value, condition.llvm_value.type(0)))

    def get_thread_index(self) -> Value:
        return self.call_function("omp_get_thread_num", I32).convert_to(I64)

    def get_thread_count(self) -> Value:
        return self.call_function("omp_get_num_threads", I32).convert_to(I64)

    def wait_at_barrier(self) -> None:
        self.call_function("GOMP_barrier", ir.VoidType())

    def allocate_scratch(self, count: Value, element_type: ElementType) -> Pointer:
        """Return aligned thread-local memory that is freed when the kernel returns. Call it outside any loop."""
        address = self.call_function("malloc", I64, count * (_count_bits(element_type) // 8) + CACHE_LINE_BYTES)
        self._allocations.append(address)
        return Pointer((address + (CACHE_LINE_BYTES - 1)) & -CACHE_LINE_BYTES, element_type)

    def call_function(self, name: str, return_type: Any, *arguments: Value) -> Value:
        llvm_arguments = [argument.llvm_value for argument in arguments]
        function = self.ir.module.globals.get(name)
        if function is None:
            signature = ir.FunctionType(return_type, [argument.type for argument in llvm_arguments])
            function = ir.Function(self.ir.module, signature, name)
        return Value(self, self.ir.call(function, llvm_arguments))

    def pin_to_register(self, vector: Value) -> Value:
        """Force an x86 vector to be computed here. Otherwise LLVM defers additions and spills registers."""
        signature = ir.FunctionType(vector.llvm_value.type, [vector.llvm_value.type])
        return Value(self, self.ir.asm(signature, "", "=x,0", [vector.llvm_value], side_effect=True))

    def emit_return(self) -> None:
        for address in self._allocations:
            self.call_function("free", ir.VoidType(), address)
        self.ir.ret_void()


def sum_lanes_jointly(vectors: list[Value]) -> Value:
    """Return a vector whose lane i is the sum of the lanes of `vectors[i]`.

    Each round merges pairs of vectors and halves the lanes of each sum, which takes fewer instructions than
    reducing the vectors one by one.
    """
    vector_count = len(vectors)
    lanes_per_sum = vectors[0].lanes
    while lanes_per_sum > 1 or len(vectors) > 1:
        merged_lanes = range(vectors[0].lanes * min(len(vectors), 2))
        low_lanes = [lane for lane in merged_lanes if lane % lanes_per_sum < lanes_per_sum // 2]
        high_lanes = [lane + lanes_per_sum // 2 for lane in low_lanes]
        vectors = [
            first.shuffle_lanes(low_lanes, second) + first.shuffle_lanes(high_lanes, second)
            for first, second in zip_longest(vectors[::2], vectors[1::2])
        ]
        lanes_per_sum //= 2
    assert vectors[0].lanes == vector_count
    return vectors[0]


def _get_llvm_type(element_type: ElementType, lanes: int) -> Any:
    return ir.VectorType(element_type, lanes) if lanes else element_type


def _count_bits(element_type: ElementType) -> int:
    if element_type == F32:
        return 32
    return 16 if element_type == F16 else element_type.width
