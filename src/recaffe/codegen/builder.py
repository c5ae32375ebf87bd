"""A small language for kernels, embedded in Python, that writes LLVM IR.

Running a template once writes the function: a Python loop unrolls, and `with k.loop(...)` is a
loop at run time. Integers are 64-bit, addresses are integers, and vectors are `k.lanes` wide.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from recaffe.codegen.target import Target

INT = "i64"
_FLOAT_NAMES = {"add": "fadd", "sub": "fsub", "mul": "fmul", "sdiv": "fdiv"}
_FLOAT_TESTS = {"slt": "olt", "sle": "ole", "sgt": "ogt", "sge": "oge", "eq": "oeq", "ne": "une"}


class Value:
    __slots__ = ("k", "text", "type")

    def __init__(self, k: Builder, type: str, text: str) -> None:
        self.k, self.type, self.text = k, type, text

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    def __bool__(self) -> bool:
        raise TypeError("a run-time value cannot steer Python; use k.when or k.select")

    def binary(self, name: str, other: Operand, swap: bool = False) -> Value:
        other = self.k.constant(self.type, other)
        a, b = (other, self) if swap else (self, other)
        name = _FLOAT_NAMES[name] if "float" in self.type else name
        return self.k.emit(self.type, f"{name} {a}, {b.text}")

    def compare(self, test: str, other: Operand) -> Value:
        name = f"fcmp {_FLOAT_TESTS[test]}" if "float" in self.type else f"icmp {test}"
        right = self.k.constant(self.type, other).text
        return self.k.emit(self.with_element("i1"), f"{name} {self}, {right}")

    def with_element(self, element: str) -> str:
        return f"{self.type.rpartition(' ')[0]} {element}>" if "<" in self.type else element

    def cast(self, how: str, element: str) -> Value:
        type = self.with_element(element)
        return self.k.emit(type, f"{how} {self} to {type}")

    def __add__(self, other: Operand) -> Value:
        return self.binary("add", other)

    def __sub__(self, other: Operand) -> Value:
        return self.binary("sub", other)

    def __rsub__(self, other: Operand) -> Value:
        return self.binary("sub", other, swap=True)

    def __mul__(self, other: Operand) -> Value:
        return self.binary("mul", other)

    def __truediv__(self, other: Operand) -> Value:
        return self.binary("sdiv", other)

    def __rtruediv__(self, other: Operand) -> Value:
        return self.binary("sdiv", other, swap=True)

    def __floordiv__(self, other: Operand) -> Value:
        """Divide values that are not negative. `%` needs the same."""
        return self.binary("udiv", other)

    def __mod__(self, other: Operand) -> Value:
        return self.binary("urem", other)

    def __and__(self, other: Operand) -> Value:
        return self.binary("and", other)

    def __or__(self, other: Operand) -> Value:
        return self.binary("or", other)

    def __xor__(self, other: Operand) -> Value:
        return self.binary("xor", other)

    def __lshift__(self, other: Operand) -> Value:
        return self.binary("shl", other)

    def __rshift__(self, other: Operand) -> Value:
        return self.binary("lshr", other)

    def __neg__(self) -> Value:
        return self.k.emit(self.type, f"fneg {self}") if "float" in self.type else 0 - self

    def __lt__(self, other: Operand) -> Value:
        return self.compare("slt", other)

    def __le__(self, other: Operand) -> Value:
        return self.compare("sle", other)

    def __gt__(self, other: Operand) -> Value:
        return self.compare("sgt", other)

    def __ge__(self, other: Operand) -> Value:
        return self.compare("sge", other)

    def equals(self, other: Operand) -> Value:
        return self.compare("eq", other)

    def differs(self, other: Operand) -> Value:
        return self.compare("ne", other)

    def within(self, limit: Operand) -> Value:
        """0 <= self < limit."""
        return self.compare("ult", limit)

    __radd__ = __add__
    __rmul__ = __mul__


Operand = Value | float


class Variable:
    def __init__(self, initial: Value) -> None:
        self._k, self._type = initial.k, initial.type
        self._slot = initial.k.emit("ptr", f"alloca {initial.type}", at_entry=True)
        self.set(initial)

    def get(self) -> Value:
        return self._k.emit(self._type, f"load {self._type}, {self._slot}")

    def set(self, value: Operand) -> None:
        self._k.statement(f"store {self._k.constant(self._type, value)}, {self._slot}")

    def add(self, value: Operand) -> None:
        self.set(self.get() + value)


class Builder:
    """Writes one function of integers. The first is the address of its block of arguments."""

    def __init__(self, target: Target) -> None:
        self.target, self.lanes = target, target.lanes
        self.argument_names: list[str] = []
        self._arguments: dict[str, Value] = {}
        self._parameters = 1
        self._entry: list[str] = []
        self._body: list[str] = []
        self._declarations: dict[str, None] = {}
        self._count = 0

    def module(self, name: str) -> str:
        parameters = ", ".join(f"i64 %p{index}" for index in range(self._parameters))
        head = f"define void @{name}({parameters}) nounwind {{\nentry:"
        return "\n".join([*self._declarations, head, *self._entry, *self._body, "ret void\n}"])

    def emit(self, type: str, instruction: str, at_entry: bool = False) -> Value:
        self._count += 1
        (self._entry if at_entry else self._body).append(f"%v{self._count} = {instruction}")
        return Value(self, type, f"%v{self._count}")

    def statement(self, instruction: str) -> None:
        self._body.append(instruction)

    def parameters(self, count: int) -> list[Value]:
        """What the caller passes after the block."""
        self._parameters = count + 1
        return [Value(self, INT, f"%p{index + 1}") for index in range(count)]

    def argument(self, name: str) -> Value:
        """A word of the block, which is filled by name. Its first word is the function itself."""
        if name not in self._arguments:
            self.argument_names.append(name)
            body, self._body = self._body, self._entry
            self._arguments[name] = self.word(Value(self, INT, "%p0"), len(self.argument_names))
            self._body = body
        return self._arguments[name]

    def late_argument(self, name: str) -> Value:
        """An argument read where it is used, so that it takes no register in the loops before."""
        if name not in self.argument_names:
            self.argument_names.append(name)
        return self.word(Value(self, INT, "%p0"), self.argument_names.index(name) + 1)

    def variable(self, initial: Value) -> Variable:
        return Variable(initial)

    def opaque(self, value: Value) -> Value:
        """The same integer. LLVM would otherwise turn one offset into a counter for each row."""
        return self.emit(INT, f'call i64 asm "", "=r,0"({value})')

    def vector(self, element: str = "float") -> str:
        return f"<{self.lanes} x {element}>"

    def constant(self, type: str, value: Operand) -> Value:
        if isinstance(value, Value):
            return value
        element = type.strip("<>").rpartition(" ")[2]
        if element == "float":
            single = struct.unpack("f", struct.pack("f", value))[0]
            text = "0x" + struct.pack(">d", single).hex()
        else:
            text = str(int(value))
        return Value(self, type, f"splat ({element} {text})" if "<" in type else text)

    def integer(self, value: Operand) -> Value:
        return self.constant(INT, value)

    def floats(self, value: Operand) -> Value:
        return self.constant(self.vector(), value)

    def lane_numbers(self, element: str) -> Value:
        numbers = ", ".join(f"{element} {lane}" for lane in range(self.lanes))
        return Value(self, self.vector(element), f"<{numbers}>")

    def splat(self, scalar: Value) -> Value:
        type = self.vector(scalar.type)
        first = self.emit(type, f"insertelement {type} poison, {scalar}, i32 0")
        return self.shuffle(first, first, [0] * self.lanes)

    def shuffle(self, a: Value, b: Value, lanes: Sequence[int]) -> Value:
        mask = ", ".join(f"i32 {lane}" for lane in lanes)
        type = f"<{len(lanes)} x {a.type.rpartition(' ')[2]}"
        return self.emit(type, f"shufflevector {a}, {b}, <{len(lanes)} x i32> <{mask}>")

    def select(self, condition: Value, if_true: Operand, if_false: Operand) -> Value:
        type = next((v.type for v in (if_true, if_false) if isinstance(v, Value)), INT)
        a, b = self.constant(type, if_true), self.constant(type, if_false)
        return self.emit(type, f"select {condition}, {a}, {b}")

    def min(self, a: Value, b: Operand) -> Value:
        return self.select(a > b, b, a)

    def max(self, a: Value, b: Operand) -> Value:
        return self.select(a < b, b, a)

    def intrinsic(self, name: str, type: str, *arguments: Value) -> Value:
        types = ", ".join(argument.type for argument in arguments)
        self._declarations[f"declare {type} @llvm.{name}({types})"] = None
        call = f"call {type} @llvm.{name}({', '.join(map(str, arguments))})"
        if type != "void":
            return self.emit(type, call)
        self.statement(call)
        return self.integer(0)

    def math(self, name: str, *arguments: Value) -> Value:
        return self.intrinsic(f"{name}.v{self.lanes}f32", arguments[0].type, *arguments)

    def fma(self, a: Value, b: Operand, c: Operand) -> Value:
        return self.math("fmuladd", a, self.floats(b), self.floats(c))

    def pointer(self, address: Value, offset: Operand = 0) -> Value:
        base = self.emit("ptr", f"inttoptr {address} to ptr")
        return self.emit("ptr", f"getelementptr i8, {base}, {self.integer(offset)}")

    def load(self, type: str, address: Value, offset: Operand = 0) -> Value:
        return self.emit(type, f"load {type}, {self.pointer(address, offset)}, align 1")

    def store(self, value: Value, address: Value, offset: Operand = 0) -> None:
        self.statement(f"store {value}, {self.pointer(address, offset)}, align 1")

    def word(self, table: Value, index: Operand) -> Value:
        return self.load(INT, table, index * 8)

    def set_word(self, table: Value, index: Operand, value: Operand) -> None:
        self.store(self.integer(value), table, index * 8)

    def prefetch(
        self, address: Value, offset: Operand = 0, nearest: bool = True, to_write: bool = False
    ) -> None:
        """Fetch a line into the first cache level, or else the second."""
        flags = [self.constant("i32", flag) for flag in (to_write, 3 if nearest else 2, 1)]
        self.intrinsic("prefetch.p0", "void", self.pointer(address, offset), *flags)

    def stack(self, size: int) -> Value:
        """Reserve aligned bytes. Keep a frame under a page, or Windows wants a stack probe."""
        slot = self.emit("ptr", f"alloca [{size} x i8], align 64", at_entry=True)
        return self.emit(INT, f"ptrtoint {slot} to i64", at_entry=True)

    def call(self, block: Value, *parameters: Operand) -> None:
        """Run the kernel whose block of arguments is at this address."""
        function = self.load("ptr", block)
        passed = ", ".join(str(self.integer(value)) for value in (block, *parameters))
        self.statement(f"call void {function.text}({passed})")

    def _labels(self, count: int) -> list[str]:
        self._count += count
        return [f"b{self._count - index}" for index in range(count)]

    def _enter(self, label: str, jump_to: str | None = None) -> None:
        self._body += [f"br label %{jump_to or label}", f"{label}:"]

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        inside, after = self._labels(2)
        self._body += [f"br {condition}, label %{inside}, label %{after}", f"{inside}:"]
        yield
        self._enter(after)

    def either(self, condition: Value) -> Iterator[bool]:
        """In a Python `for`: writes the body once for each outcome."""
        yes, no, after = self._labels(3)
        self._body += [f"br {condition}, label %{yes}, label %{no}", f"{yes}:"]
        yield True
        self._enter(no, jump_to=after)
        yield False
        self._enter(after)

    @contextmanager
    def repeat_while(self, flag: Variable) -> Iterator[None]:
        """Runs the body, and again for as long as it leaves `flag` true."""
        inside, after = self._labels(2)
        self._enter(inside)
        yield
        self._body += [f"br {flag.get()}, label %{inside}, label %{after}", f"{after}:"]

    @contextmanager
    def loop(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
        counter = Variable(self.integer(start))
        again = Variable(counter.get() < stop)
        with self.when(again.get()), self.repeat_while(again):
            yield counter.get()
            counter.add(step)
            again.set(counter.get() < stop)
