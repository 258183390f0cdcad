"""The text of one kernel's PTX, as a list of instructions."""

import itertools
import re
from typing import NamedTuple

from tests.support.ptx.faults import NotModelled

_COMMENTS = re.compile(r"//.*|\.loc\s.*")
_STATEMENT = re.compile(r"[{}]|[\w$]+:(?!:)|[^\s{};][^;]*;")
_INSTRUCTION = re.compile(r"(?:@(\S+)\s+)?([^\s;]+)\s*(.*);", re.DOTALL)
_OPERAND = re.compile(r"\[[^]]*]|{[^}]*}|[^\s,]+")
_WORD = re.compile(r"[^][\s,{}+]+")


class Address(NamedTuple):
    """`[base + offset]`, or for a tensor copy `[base, {coordinates}]`."""

    base: str
    offset: int = 0
    coordinates: tuple[str, ...] = ()


class Instruction(NamedTuple):
    guard: str | None
    opcode: str
    """The name with all its modifiers."""
    operands: list
    """Names and literals as text, `{vectors}` as lists, and `Address`es. A label is an index."""
    text: str


class Kernel(NamedTuple):
    name: str
    parameters: list[str]
    register_types: dict[str, str]
    instructions: list[Instruction]


def _operand(text):
    if text[0] == "{":
        return _WORD.findall(text)
    if text[0] != "[":
        return text
    base, *rest = _WORD.findall(text)
    if "{" in text:
        return Address(base, coordinates=tuple(rest))
    return Address(base, sum(int(offset, 0) for offset in rest))


def _declared_registers(statement):
    """Yields names and types from `.reg .b32 %r<3>;` or `.reg .pred p, q;`."""
    kind, names = re.fullmatch(r"\.reg\s*\.(\w+)\s+(.*);", statement, re.DOTALL).groups()
    for name in _WORD.findall(names):
        stem, _, count = name.rstrip(">").partition("<")
        for suffix in range(int(count)) if count else [""]:
            yield f"{stem}{suffix}", kind


def _renamed(statement, new_names):
    return re.sub(r"(?<![\w.])[%\w]+", lambda word: new_names.get(word[0], word[0]), statement)


def parse(text):
    head, body = _COMMENTS.sub("", text[text.index(".entry") :]).split("{", 1)
    register_types = {}
    instructions = []
    labels = {}
    branches = []
    # Inline assembly reuses its names in `{ }` scopes, so those get the scope's number.
    scope_numbers = itertools.count()
    scopes = [(next(scope_numbers), {})]
    for match in _STATEMENT.finditer(body):
        statement = match[0]
        scope, local_names = scopes[-1]
        if statement == "{":
            scopes.append((next(scope_numbers), dict(local_names)))
        elif statement == "}":
            scopes.pop()
            if not scopes:
                break
        elif statement.endswith(":"):
            labels[scope, statement[:-1]] = len(instructions)
        elif statement.startswith(".reg"):
            for name, kind in _declared_registers(statement):
                if scope:
                    local_names[name] = f"{name}_in_{scope}"
                register_types[local_names.get(name, name)] = kind
        elif statement.startswith("."):
            if not re.match(r"\.pragma|\.shared .* __dynamic_shmem__0;", statement):
                raise NotModelled(statement)
        else:
            renamed = _renamed(statement, local_names) if local_names else statement
            guard, opcode, operands = _INSTRUCTION.match(renamed).groups()
            operands = [_operand(operand) for operand in _OPERAND.findall(operands)]
            instructions.append(Instruction(guard, opcode, operands, statement))
            if opcode in ("bra", "bra.uni"):
                branches.append((operands, [number for number, _ in reversed(scopes)]))

    for operands, enclosing in branches:
        keys = [(scope, operands[0]) for scope in enclosing]
        operands[0] = next(labels[key] for key in keys if key in labels)
    name = re.match(r"\.entry\s+(\w+)", head)[1]
    return Kernel(name, re.findall(r"\w+_param_\d+", head), register_types, instructions)
