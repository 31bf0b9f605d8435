"""Gin files as data. Nothing that they name is imported or called."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from unshard.containers import limits
from unshard.containers.documents import read_text
from unshard.containers.place import Place
from unshard.errors import Refusal
from unshard.sources.checkpoint import find_packed

_STRING = r"""'{3}[\s\S]*?'{3}|"{3}[\s\S]*?"{3}|'(?:\\.|[^'\\\n])*+'|"(?:\\.|[^"\\\n])*+\""""
_TOKEN = re.compile(rf"{_STRING}|#[^\n]*|\\[ \t]*\n|[\s\S]")
_SYMBOL = re.compile(rf"({_STRING})|([%@])([\w./]+)(?:\(\s*\))?")
_IMPORT = re.compile(r"(?:from\s+([\w.]+)\s+)?import\s+([\w.]+)(?:\s+as\s+(\w+))?")
_INCLUDE = re.compile(r"""include\s+['"](.+)['"]""")
_BINDING = re.compile(r"([\w./]+)\s*=\s*(.+)", re.DOTALL)
_BLOCK = re.compile(r"([\w./]+)\s*:")
_LONGEST_VALUE = 100_000


@dataclass(frozen=True)
class Reference:
    """`@scope/module.Class`, with the module spelled out."""

    scope: str
    target: str

    @property
    def name(self) -> str:
        return self.target.rpartition(".")[2]


@dataclass(frozen=True)
class Unbound:
    macro: str

    def __repr__(self) -> str:
        return f"%{self.macro}"


@dataclass(frozen=True)
class _Value:
    text: str
    where: str
    imports: dict[str, str]


class Gin:
    def __init__(self, file: Place) -> None:
        self.missing_includes: list[str] = []
        self._folder = file.parent
        self._macros: dict[str, _Value] = {}
        self._bindings: dict[tuple[Reference, str], _Value] = {}
        self._files_read = self._evaluations = 0
        self._read(file)

    def configured(self) -> list[Reference]:
        """Everything that has a binding."""
        return list(dict.fromkeys(reference for reference, _ in self._bindings))

    def macro(self, name: str) -> Any:
        return self._evaluate(self._macros[name], 0) if name in self._macros else Unbound(name)

    def keys(self, reference: Reference) -> list[str]:
        return list(self._values(reference))

    def value(self, reference: Reference, key: str) -> Any:
        """A bound value, or None. A reference in it without a scope inherits this one's."""
        bound = self._values(reference).get(key)
        value = bound and self._evaluate(bound, 0)
        if isinstance(value, Reference) and not value.scope:
            return Reference(reference.scope, value.target)
        return value

    def _values(self, reference: Reference) -> dict[str, _Value]:
        # A scoped binding lies on top of the unscoped one.
        applicable = [
            (len(bound.scope), key, value)
            for (bound, key), value in self._bindings.items()
            if _same_target(bound.target, reference.target)
            and (not bound.scope or f"{reference.scope}/".startswith(f"{bound.scope}/"))
        ]
        return {key: value for _, key, value in sorted(applicable, key=lambda entry: entry[0])}

    def _read(self, file: Place) -> None:
        self._files_read += 1
        limits.enforce(file, "included files", self._files_read, limits.NESTING)
        imports: dict[str, str] = {}
        block = None
        for number, line in _statements(read_text(file)):
            statement, where = line.strip(), f"{file.name}, line {number}"
            block = block if line[0].isspace() else None
            if match := _IMPORT.fullmatch(statement):
                module = ".".join(filter(None, match.groups()[:2]))
                imports[match[3] or match[2]] = module
            elif match := _INCLUDE.fullmatch(statement):
                included = find_packed(match[1], [self._folder])
                if included and included.path != file.path:
                    self._read(included)
                else:
                    self.missing_includes.append(match[1])
            elif match := _BLOCK.fullmatch(statement):
                block = match[1]
            elif match := _BINDING.fullmatch(statement):
                name = f"{block}.{match[1]}" if block else match[1].removesuffix("/macro.value")
                target, _, key = name.rpartition(".")
                value = _Value(match[2], where, imports)
                if target:
                    binding = _reference(target, imports), key
                    self._bindings.pop(binding, None)  # so that the order says which came last
                    self._bindings[binding] = value
                else:
                    self._macros[name] = value
            else:
                raise Refusal(f"{where} is not a gin statement.")

    def _evaluate(self, value: _Value, depth: int) -> Any:
        self._evaluations += 1
        limits.enforce(value.where, "the nesting of macros", depth, limits.NESTING)
        limits.enforce(value.where, "macros expanded", self._evaluations, _LONGEST_VALUE)
        limits.enforce(value.where, "the length of a value", len(value.text), _LONGEST_VALUE)
        symbols: list[Any] = []

        def set_aside(match: re.Match[str]) -> str:
            if match[1]:
                return match[1]
            if match[2] == "@":
                symbols.append(_reference(match[3], value.imports))
            elif match[3] in self._macros:
                symbols.append(self._evaluate(self._macros[match[3]], depth + 1))
            else:
                symbols.append(Unbound(match[3]))
            return f"__symbol_{len(symbols) - 1}"

        def build(node: ast.expr) -> Any:
            if isinstance(node, ast.Name) and node.id.startswith("__symbol_"):
                return symbols[int(node.id.removeprefix("__symbol_"))]
            if isinstance(node, ast.Tuple | ast.List):
                return [build(element) for element in node.elts]
            if isinstance(node, ast.Dict):
                return {
                    build(k): build(v) for k, v in zip(node.keys, node.values, strict=True) if k
                }
            return ast.literal_eval(node)

        try:
            return build(ast.parse(_SYMBOL.sub(set_aside, value.text), mode="eval").body)
        except SyntaxError, ValueError, TypeError, IndexError, MemoryError, RecursionError:
            raise Refusal(f"{value.where}: {value.text[:60]} is not a gin value.") from None


def _statements(text: str) -> Iterator[tuple[int, str]]:
    """Lines without comments. Open brackets and a backslash carry one on to the next."""
    parts: list[str] = []
    depth, number, start = 0, 1, 1
    for match in _TOKEN.finditer(text + "\n"):
        token = match[0]
        number += token.count("\n")
        depth += (token in ("(", "[", "{")) - (token in (")", "]", "}"))
        if token == "\n" and depth <= 0:
            if (line := "".join(parts)).strip():
                yield start, line
            parts, depth, start = [], 0, number
        elif not token.startswith("#"):
            parts.append(" " if token.startswith("\\") and token.endswith("\n") else token)
    if "".join(parts).strip():
        raise Refusal(f"The gin file never closes the bracket that it opens on line {start}.")


def _reference(text: str, imports: dict[str, str]) -> Reference:
    scope, _, target = text.rpartition("/")
    first, dot, rest = target.partition(".")
    return Reference(scope, imports.get(first, first) + dot + rest)


def _same_target(one: str, other: str) -> bool:
    """Gin lets a name drop leading modules."""
    return f".{one}".endswith(f".{other}") or f".{other}".endswith(f".{one}")
