"""Parses a binary pickle as data. It imports nothing and calls only the caller's constructors.

`pickle.Unpickler` is unsuitable even with a restricted `find_class`: it sizes its memo from the
stream, hashes arbitrary keys, and calls `__setstate__` and `__setitem__` on what it builds.
"""

import io
import pickletools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

MAX_OPERATIONS = 2_000_000  # per file; a tensor takes about 70
MAX_KEY_LENGTH = 1024
_CALL_COST = 20

_LITERAL_OPCODES = frozenset(
    {"INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "BINFLOAT"}
    | {"BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"}
    | {"BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"}
)
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_TUPLE_LENGTHS = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


class FormatError(Exception):
    """The data is truncated, is malformed or exceeds a limit."""


class UnsupportedGlobalError(Exception):
    """The pickle refers to a class or function outside the allowlist. `args[0]` is its name."""


class Placeholder:
    """Replaces an object whose value is not needed, and discards its arguments and state."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


@dataclass(frozen=True, eq=False)
class Global:
    """A reference to an allowlisted class, function or constant."""

    name: str


class PickleParser:
    """Parses the pickles of one file, which share the `MAX_OPERATIONS` limit.

    constructors: by qualified name, the function that replaces each allowlisted global.
    load_persistent: resolves a persistent id.
    set_state: applies a BUILD opcode's state to an object.
    """

    def __init__(
        self,
        constructors: Mapping[str, Callable[..., Any]],
        load_persistent: Callable[[Any], Any],
        set_state: Callable[[Any, Any], None],
    ) -> None:
        self._constructors = constructors
        self._load_persistent, self._set_state = load_persistent, set_state
        self._operation_count = 0
        self._stacks: list[list[Any]] = []  # MARK starts a new stack
        self._memo: dict[int, Any] = {}

    def parse(self, stream: io.BytesIO) -> Any:
        """Return the value of the next pickle in `stream`."""
        self._stacks, self._memo = [[]], {}
        for opcode, argument in _read_opcodes(stream):
            self.count_operations(1)
            try:
                self._apply_opcode(opcode, argument)
            except (IndexError, KeyError) as error:
                raise FormatError(
                    f"{opcode} before byte {stream.tell()} refers to a missing stack or memo entry"
                ) from error
        if len(self._stacks) != 1 or len(self._stacks[0]) != 1:
            raise FormatError(f"the pickle that ends at byte {stream.tell()} has no single value")
        return self._stacks[0][0]

    def count_operations(self, count: int) -> None:
        self._operation_count += count
        if self._operation_count > MAX_OPERATIONS:
            raise FormatError(f"it exceeds the limit of {MAX_OPERATIONS:,} pickle operations")

    def _apply_opcode(self, opcode: str, argument: Any) -> None:
        stack = self._stacks[-1]
        match opcode:
            case _ if opcode in _LITERAL_OPCODES:
                stack.append(argument)
            case "BINPUT" | "LONG_BINPUT":
                self._memo[argument] = stack[-1]
            case "MEMOIZE":
                self._memo[len(self._memo)] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(self._memo[argument])
            case "MARK":
                self._stacks.append([])
            case _ if opcode in _CONSTANTS:
                stack.append(_CONSTANTS[opcode])
            case "BINSTRING" | "SHORT_BINSTRING":  # a Python 2 str, which genops reads as Latin-1
                stack.append(argument.encode("latin-1").decode(errors="replace"))
            case "EMPTY_LIST":
                stack.append([])
            case "EMPTY_DICT":
                stack.append({})
            case "EMPTY_SET":
                stack.append(Placeholder())
            case _ if opcode in _TUPLE_LENGTHS:
                stack.append(tuple([stack.pop() for _ in range(_TUPLE_LENGTHS[opcode])][::-1]))
            case "TUPLE" | "FROZENSET":
                items = self._stacks.pop()
                self._stacks[-1].append(tuple(items))
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = [stack.pop()] if opcode == "APPEND" else self._stacks.pop()
                if not isinstance(target := self._stacks[-1][-1], Placeholder):
                    require_type(target, list, f"the target of {opcode}").extend(items)
            case "SETITEM" | "SETITEMS":
                items = [stack.pop(-2), stack.pop()] if opcode == "SETITEM" else self._stacks.pop()
                if not isinstance(target := self._stacks[-1][-1], Placeholder):
                    pairs = [items[index : index + 2] for index in range(0, len(items), 2)]
                    require_type(target, dict, f"the target of {opcode}").update(build_dict(pairs))
            case "GLOBAL":
                stack.append(self._find_global(*argument.split(" ", 1)))
            case "STACK_GLOBAL":
                stack.append(self._find_global(stack.pop(-2), stack.pop()))
            case "REDUCE" | "NEWOBJ":
                stack.append(self._call_constructor(stack.pop(-2), stack.pop()))
            case "BUILD":
                self._set_state(stack[-2], stack.pop())
            case "BINPERSID":
                self.count_operations(_CALL_COST)
                stack.append(self._load_persistent(stack.pop()))
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                raise FormatError(f"unsupported pickle opcode {opcode}")

    def _find_global(self, module: Any, name: Any) -> Global:
        parts = [require_type(part, str, "a global's name")[:100] for part in (module, name)]
        if (qualified_name := ".".join(parts)) not in self._constructors:
            raise UnsupportedGlobalError(qualified_name)
        return Global(qualified_name)

    def _call_constructor(self, reference: Any, arguments: Any) -> Any:
        name = require_type(reference, Global, "a constructor").name
        require_type(arguments, tuple, f"the argument list of {name}")
        # A memo reference takes two bytes, however many items the constructor then reads.
        lengths = [len(item) for item in arguments if isinstance(item, list | tuple | dict)]
        self.count_operations(_CALL_COST + len(arguments) + sum(lengths))
        try:
            return self._constructors[name](*arguments)
        except TypeError as error:
            raise FormatError(f"invalid arguments for {name}") from error


def _read_opcodes(stream: io.BytesIO) -> Iterator[tuple[str, Any]]:
    try:
        for opcode, argument, _ in pickletools.genops(stream):
            yield opcode.name, argument
    except (ValueError, DeprecationWarning) as error:  # invalid escapes warn
        raise FormatError(f"incomplete or invalid pickle data at byte {stream.tell()}") from error


def require_type(value: Any, expected_type: type, description: str) -> Any:
    # Messages never include `value`: the repr of a shared structure can have exponential size.
    if not isinstance(value, expected_type):
        raise FormatError(
            f"{description} has type {type(value).__name__}, expected {expected_type.__name__}"
        )
    return value


def require_items(value: Any, count: int, description: str) -> Any:
    if not isinstance(value, list | tuple) or len(value) != count:
        raise FormatError(f"{description} is not a sequence of {count} items")
    return value


def is_simple_key(key: Any) -> bool:
    """Whether `key` can be hashed and compared in bounded time, with few collisions."""
    if isinstance(key, str):
        return len(key) <= MAX_KEY_LENGTH
    return isinstance(key, int) and key.bit_length() <= 64


def build_dict(items: Any = ()) -> dict[Any, Any]:
    """Build a dict from a dict or from pairs. A key that is not simple becomes a placeholder."""
    if not isinstance(items, dict | list | tuple):
        raise FormatError(f"cannot build a dict from {type(items).__name__}")
    pairs = items.items() if isinstance(items, dict) else items
    return {
        key if is_simple_key(key) else Placeholder(): value
        for key, value in (require_items(pair, 2, "a dict item") for pair in pairs)
    }
