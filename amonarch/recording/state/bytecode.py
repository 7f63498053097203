"""What an instruction of a running frame is about to touch.

Python tells a tracer which instruction is next, but not its operands. They are on the frame's
stack, at a depth that follows from the code alone.
"""

from __future__ import annotations

import dis
import enum
import functools
import sys
from collections.abc import Sequence
from types import CodeType
from typing import NamedTuple

from amonarch.recording.state.variables import Use


class Act(enum.Enum):
    """What an instruction does. The comments list its operands."""

    GET_GLOBAL = enum.auto()
    SET_GLOBAL = enum.auto()
    GET_CELL = enum.auto()  # cell
    SET_CELL = enum.auto()  # cell
    NEW_CELL = enum.auto()  # cell
    GET_ATTRIBUTE = enum.auto()  # object
    GET_INHERITED = enum.auto()  # class, object
    SET_ATTRIBUTE = enum.auto()  # object
    GET_ITEM = enum.auto()  # container, key
    SET_ITEM = enum.auto()  # container, key
    CONTAINS = enum.auto()  # key, container
    TEST = enum.auto()  # value
    ITERATE = enum.auto()  # value
    USE = enum.auto()  # values
    UPDATE = enum.auto()  # target, value
    MATCH = enum.auto()  # subject, class, names
    CALL = enum.auto()  # function, arguments
    CALL_UNPACKED = enum.auto()  # function, arguments, and perhaps keywords
    IMPORT = enum.auto()


class Access(NamedTuple):
    """`slots` hold the operands. If the result goes only to one call, `sink` holds its function."""

    act: Act
    slots: range
    name: str = ""
    use: Use = Use.READ
    sink: range = range(0)
    keywords: tuple[str, ...] = ()
    #: Whether a call's last argument is written as `None` or `1`.
    ends_in_mark: bool = False


# For each instruction: its act, how far down the stack its operands start, and their number.
_ACTS = {
    name: (act, down, count)
    for names, act, down, count in [
        ("LOAD_GLOBAL LOAD_NAME LOAD_FROM_DICT_OR_GLOBALS", Act.GET_GLOBAL, 0, 0),
        ("STORE_GLOBAL DELETE_GLOBAL", Act.SET_GLOBAL, 0, 0),
        ("LOAD_DEREF LOAD_CLASSDEREF LOAD_FROM_DICT_OR_DEREF", Act.GET_CELL, 0, 0),
        ("STORE_DEREF DELETE_DEREF", Act.SET_CELL, 0, 0),
        ("LOAD_ATTR LOAD_METHOD IMPORT_FROM", Act.GET_ATTRIBUTE, 1, 1),
        ("LOAD_SUPER_ATTR", Act.GET_INHERITED, 2, 2),
        ("STORE_ATTR DELETE_ATTR", Act.SET_ATTRIBUTE, 1, 1),
        ("BINARY_SUBSCR", Act.GET_ITEM, 2, 2),
        ("STORE_SUBSCR DELETE_SUBSCR", Act.SET_ITEM, 2, 2),
        ("CONTAINS_OP", Act.CONTAINS, 2, 2),
        ("TO_BOOL UNARY_NOT GET_LEN JUMP_IF_TRUE_OR_POP JUMP_IF_FALSE_OR_POP", Act.TEST, 1, 1),
        ("POP_JUMP_IF_TRUE POP_JUMP_FORWARD_IF_TRUE POP_JUMP_BACKWARD_IF_TRUE", Act.TEST, 1, 1),
        ("POP_JUMP_IF_FALSE POP_JUMP_FORWARD_IF_FALSE POP_JUMP_BACKWARD_IF_FALSE", Act.TEST, 1, 1),
        ("GET_ITER UNPACK_SEQUENCE UNPACK_EX LIST_EXTEND SET_UPDATE", Act.ITERATE, 1, 1),
        ("DICT_UPDATE DICT_MERGE GET_YIELD_FROM_ITER YIELD_VALUE", Act.USE, 1, 1),
        ("UNARY_NEGATIVE UNARY_POSITIVE UNARY_INVERT CALL_INTRINSIC_1", Act.USE, 1, 1),
        ("FORMAT_VALUE FORMAT_SIMPLE CONVERT_VALUE", Act.USE, 1, 1),
        ("BINARY_OP COMPARE_OP FORMAT_WITH_SPEC MATCH_KEYS", Act.USE, 2, 2),
        ("BINARY_SLICE", Act.USE, 3, 3),
        ("STORE_SLICE", Act.USE, 4, 4),
        ("MATCH_CLASS", Act.MATCH, 3, 3),
        ("IMPORT_NAME", Act.IMPORT, 0, 0),
    ]
    for name in names.split()
}
_CALL = "PRECALL" if sys.version_info < (3, 12) else "CALL"
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD")
_LITERALS = ("LOAD_CONST", "LOAD_SMALL_INT")
_PUSHES = (*_LITERALS, "LOAD_FAST", "LOAD_GLOBAL", "LOAD_DEREF", "PUSH_NULL")
_FORMATS = ("FORMAT_", "CONVERT_VALUE", "BUILD_STRING", "BUILD_TUPLE")


def _variables_of(code: CodeType) -> list[str]:
    """In the order of their slots. The captured variables follow them, and then the stack."""
    return list(dict.fromkeys((*code.co_varnames, *code.co_cellvars)))


def cell_slots(code: CodeType) -> list[int]:
    """Those of the cells that the code itself makes."""
    return list(map(_variables_of(code).index, code.co_cellvars))


class Listing:
    """`accesses` are by offset."""

    def __init__(self, code: CodeType) -> None:
        self.accesses: dict[int, Access] = {}
        self._code = code
        self._own = len(_variables_of(code))
        bytecode = dis.Bytecode(code)
        self._instructions = list(bytecode)
        self._depths = _depths(bytecode, self._instructions)
        offsets = []  # Python 3.11 announces an instruction at its first prefix
        for at, instruction in enumerate(self._instructions):
            offsets.append(instruction.offset)
            if instruction.opname != "EXTENDED_ARG":
                if at in self._depths and (access := self._access(at)) is not None:
                    self.accesses |= dict.fromkeys(offsets, access)
                offsets = []

    def _access(self, at: int) -> Access | None:
        instruction = self._instructions[at]
        name, arg = instruction.opname, instruction.arg or 0
        top = self._top(at)
        if slots := self._call_slots(at):
            sink = self._sink(at + (name == "PRECALL"))
            keywords, mark = self._keywords(at), self._follows_mark(at)
            return Access(Act.CALL, slots, sink=sink, keywords=keywords, ends_in_mark=mark)
        if name == "CALL_FUNCTION_EX":
            return Access(Act.CALL_UNPACKED, range(top + _effect(instruction) - 1, top))
        if name == "RETURN_VALUE" and self._code.co_name == "<lambda>":
            return Access(Act.USE, range(top - 1, top))  # its caller may be `map` or `sorted`
        if name not in _ACTS:
            return None
        act, down, count = _ACTS[name]
        slots = range(top - down, top - down + count)
        if act in (Act.GET_CELL, Act.SET_CELL):
            slots = range(arg, arg + 1)
            if arg < self._own:
                return Access(Act.NEW_CELL, slots) if act is Act.SET_CELL else None
        elif name == "BINARY_OP" and instruction.argrepr == "[]":
            act = Act.GET_ITEM
        elif name == "BINARY_OP" and instruction.argrepr.endswith("="):
            act = Act.UPDATE
        elif name == "FORMAT_VALUE":
            slots = range(top + _effect(instruction) - 1, top)
        elif name == "STORE_SUBSCR":
            slots = range(top - 3, top)  # the value too, which a tensor or an array reads
        if not act.name.startswith("GET_"):
            return Access(act, slots, str(instruction.argval))
        user = self._user_of(at)
        # The operator follows its right operand at once, and that one is read like any other.
        counts = user is not None and user > at + 1 and self._operator(user) in ("+=", "-=")
        use = Use.TALLIED if counts else Use.READ
        return Access(act, slots, str(instruction.argval), use, self._sink(at))

    def _top(self, at: int) -> int:
        return self._own + len(self._code.co_freevars) + self._depths[at]

    def _operator(self, at: int) -> str:
        instruction = self._instructions[at]
        return instruction.argrepr if instruction.opname == "BINARY_OP" else ""

    def _call_slots(self, at: int) -> range:
        """Two for the function, and then the arguments. Empty for other instructions."""
        instruction = self._instructions[at]
        if instruction.opname not in (_CALL, "CALL_KW"):
            return range(0)
        end = self._top(at) - (instruction.opname == "CALL_KW")
        return range(end - (instruction.arg or 0) - 2, end)

    def _follows_mark(self, at: int) -> bool:
        before = self._instructions[at - 1]
        is_literal = before.opname in _LITERALS and not self._instructions[at].is_jump_target
        return is_literal and repr(before.argval) in ("None", "1")

    def _keywords(self, call: int) -> tuple[str, ...]:
        at = call - 1
        while self._instructions[at].opname == "EXTENDED_ARG":
            at -= 1
        before = self._instructions[at]
        if before.opname == "KW_NAMES" or self._instructions[call].opname == "CALL_KW":
            return tuple(self._code.co_consts[before.arg or 0])
        return ()

    def _user_of(self, at: int) -> int | None:
        """The next instruction to touch this one's result, if it is sure to be the only one."""
        depth = self._depths.get(at + 1, 0)
        for later in range(at + 1, len(self._instructions) - 1):
            instruction = self._instructions[later]
            if later not in self._depths or instruction.opcode in _JUMPS:
                break
            if instruction.opname in ("COPY", "SWAP"):
                break
            if not instruction.opname.startswith((*_PUSHES, "EXTENDED_ARG", "KW_NAMES")) and (
                self._depths[later] == depth or self._depths.get(later + 1, 0) <= depth
            ):
                return later
        return None

    def _sink(self, at: int) -> range:
        """Follows a result through arithmetic and formatting, to the arguments of a call."""
        while (user := self._user_of(at)) is not None:
            if call := self._call_slots(user):
                return call[:2] if self._top(at + 1) - 1 in call[2:] else range(0)
            is_format = self._instructions[user].opname.startswith(_FORMATS)
            if not is_format and self._operator(user) not in ("+", "-", "*", "/", "//", "%"):
                break
            at = user
        return range(0)


def _effect(instruction: dis.Instruction, jump: bool = False) -> int:
    if instruction.opname == "RETURN_GENERATOR":
        return 1  # what the first `send` pushes, which Python counts only from 3.13 on
    return dis.stack_effect(instruction.opcode, instruction.arg, jump=jump)


def _depths(bytecode: dis.Bytecode, instructions: Sequence[dis.Instruction]) -> dict[int, int]:
    """The stack's depth before each instruction that can be reached, by position."""
    position = {instruction.offset: at for at, instruction in enumerate(instructions)}
    handlers = bytecode.exception_entries  # type: ignore[attr-defined]
    pending = [(0, 0), *((position[h.target], h.depth + h.lasti + 1) for h in handlers)]
    depths: dict[int, int] = {}
    while pending:
        at, depth = pending.pop()
        if depths.get(at, depth) != depth or not 0 <= depth <= bytecode.codeobj.co_stacksize:
            raise ValueError(f"the stack of {bytecode.codeobj.co_qualname} cannot be followed")
        if at not in depths:
            depths[at], instruction = depth, instructions[at]
            if instruction.opcode in _JUMPS:
                pending.append((position[instruction.argval], depth + _effect(instruction, True)))
            if not instruction.opname.startswith((*_ENDS, "JUMP_BACKWARD")):
                pending.append((at + 1, depth + _effect(instruction)))
    return depths


listing_of = functools.lru_cache(maxsize=4096)(Listing)
