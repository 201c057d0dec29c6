"""Static analysis of one Python file: what each top-level statement binds, reads and imports."""

import ast
import os
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib.util import resolve_name
from pathlib import Path
from typing import Any

from rsablate.errors import UserError

# A dotted name, split: `nn.Conv2d` is `("nn", "Conv2d")`.
type NamePath = tuple[str, ...]

FUNCTION_NODES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
DEFINITION_NODES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
COMPREHENSION_NODES = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
IGNORED_FIELDS = {"is_lazy", "kind", "type_comment"}
# Calls and decorators that modify no other definition. Any other call at import time is a side effect.
PURE_CALLABLES = re.compile(
    r"(abc|collections|contextlib|dataclasses|enum|math|typing)\.\w+|logging\.getLogger|\w+\.(setter|deleter)"
    r"|functools\.(cache|cached_property|lru_cache|partial|total_ordering|wraps)|(torch\.)?nn\.[A-Z]\w*"
    r"|torch\.(autocast|compile|device|inference_mode|no_grad|tensor|jit\.\w+|(cuda\.)?amp\.\w+)"
    r"|classmethod|staticmethod|property|dict|float|frozenset|int|len|list|object|range|set|str|tuple"
)
SEARCH_PATH_FUNCTIONS = {"site.addsitedir", "sys.path.append", "sys.path.extend", "sys.path.insert"}
# The only objects and methods that `SourceFile.evaluate_path` uses.
PATH_OBJECTS: dict[str, Any] = {
    **{
        f"os.path.{name}": getattr(os.path, name)
        for name in ("abspath", "dirname", "expanduser", "join", "normpath", "realpath", "split")
    },
    **{
        f"os.{name}": getattr(os, name) for name in ("environ", "fspath", "getcwd", "getenv", "pardir", "sep")
    },
    "pathlib.Path": Path,
    "str": str,
    "sys.path": [],
}
PATH_ATTRIBUTES = {"absolute", "as_posix", "cwd", "get", "home", "joinpath", "parent", "parents", "resolve"}


@dataclass(frozen=True)
class Import:
    """One imported name. `import a.b as c` has the module `a.b`, the alias `c` and the path `(a, b)`."""

    module: str
    alias: str
    path: NamePath
    line: int
    at_import_time: bool


@dataclass(eq=False)
class Statement:
    """One top-level statement. An import of several names is one statement for each name."""

    node: ast.stmt
    bound_names: set[str]
    imports: list[Import]
    # The names that it reads, each with whether it is global and not local to a function.
    references: list[tuple[NamePath, bool]]
    import_time_names: set[str]
    has_side_effect: bool = field(init=False)

    @property
    def is_import(self) -> bool:
        return isinstance(self.node, ast.Import | ast.ImportFrom)


class SourceFile:
    """The parsed `source` of the file at `path`, whose relative imports start from `package`."""

    def __init__(self, source: bytes, path: Path, package: str) -> None:
        self.path, self.package = path, package
        try:
            with warnings.catch_warnings(action="ignore"):  # The import itself reports each SyntaxWarning.
                tree = ast.parse(source, str(path))
        except SyntaxError as error:
            raise UserError(f"{path}, line {error.lineno or 1}: {error.msg}.") from error
        self.statements = [self._analyze_statement(node) for node in _split_statements(tree.body)]
        self._aliases = {
            item.alias: item.path
            for statement in sorted(self.statements, key=lambda statement: statement.is_import)
            for item in statement.imports
        }
        self.bindings: dict[str, list[Statement]] = {}
        for statement in self.statements:
            statement.has_side_effect = any(map(self._is_side_effect, _walk_import_time(statement.node)))
            for name in statement.bound_names:
                self.bindings.setdefault(name, []).append(statement)

    def qualify_name(self, node: ast.AST) -> str:
        """Return the dotted name of `node` with its import alias expanded, or "" for another expression."""
        path = _get_name_path(node)
        return ".".join(self._aliases.get(path[0], path[:1]) + path[1:]) if path else ""

    def registers_subclasses(self, node: ast.AST) -> bool:
        """Return whether `node` lets code reach a subclass without naming it."""
        match node:
            case ast.FunctionDef(name="__init_subclass__") | ast.Attribute(attr="__subclasses__"):
                return True
            case ast.keyword(arg="metaclass"):
                return self.qualify_name(node.value) != "abc.ABCMeta"
        return False

    def serialize_statements(self, included: set[Statement]) -> list[str]:
        """Serialize this file's `included` statements, sorted except where their order can matter."""
        statements = [statement for statement in self.statements if statement in included]
        texts = {statement: _serialize_statement(statement) for statement in statements}
        # A repeated import, as pasted code has, is one binding.
        bindings = {(name, text) for statement, text in texts.items() for name in statement.bound_names}
        rebound = {name for name, count in Counter(name for name, _ in bindings).items() if count > 1}
        mutable = rebound.union(*(item.import_time_names for item in statements if item.has_side_effect))
        ordered, unordered, star_count = [], set(), 0
        for statement, text in texts.items():
            star_count += "*" in statement.bound_names  # `import *` can rebind any earlier name.
            if (
                statement.has_side_effect
                or statement.bound_names & rebound
                or statement.import_time_names & mutable
            ):
                ordered.append(f"{star_count} {text}")
            else:
                unordered.add(f"{star_count} {text}")
        return sorted(unordered) + ordered

    def find_search_path_entries(self, statement: Statement) -> Iterator[tuple[ast.expr, bool]]:
        """Yield each expression that `statement` adds to `sys.path`, with whether it is prepended."""
        for node in ast.walk(statement.node):
            match node:
                case ast.Call(args=[*_, entry]) if (
                    name := self.qualify_name(node.func)
                ) in SEARCH_PATH_FUNCTIONS:
                    yield entry, name == "sys.path.insert"
                case (
                    ast.Assign(targets=[ast.Subscript(value=target) | target]) | ast.AugAssign(target=target)
                ):
                    if self.qualify_name(target) == "sys.path":
                        yield node.value, isinstance(node, ast.Assign)

    def evaluate_path(self, node: ast.expr) -> Any:
        """Evaluate an expression of literals, `__file__`, `os.path` and `pathlib`; raise on any other."""
        evaluate = self.evaluate_path
        if (name := self.qualify_name(node)) in PATH_OBJECTS:
            return PATH_OBJECTS[name]
        match node:
            case ast.Constant():
                return node.value
            case ast.Name(id="__file__"):
                return str(self.path)
            case ast.Name():
                return evaluate(self._find_assigned_value(node))
            case ast.Attribute() if node.attr in PATH_ATTRIBUTES:
                return getattr(evaluate(node.value), node.attr)
            case ast.Call(keywords=[]):
                return evaluate(node.func)(*map(evaluate, node.args))
            case ast.Subscript():
                return evaluate(node.value)[evaluate(node.slice)]
            case ast.BinOp(op=ast.Div()):
                return evaluate(node.left) / evaluate(node.right)
            case ast.BinOp(op=ast.Add()):
                return evaluate(node.left) + evaluate(node.right)
            case ast.List() | ast.Tuple():
                return [evaluate(element) for element in node.elts]
            case ast.JoinedStr():
                return "".join(str(evaluate(part)) for part in node.values)
            case ast.FormattedValue(conversion=-1, format_spec=None):
                return evaluate(node.value)
        raise ValueError(f"Unsupported path expression: {ast.unparse(node)}")

    def _find_assigned_value(self, name: ast.Name) -> ast.expr:
        for statement in reversed(self.bindings.get(name.id, [])):
            match statement.node:
                case ast.Assign(targets=[ast.Name()], value=value, end_lineno=int(end_line)):
                    if end_line < name.lineno:
                        return value
                case node if node.lineno <= name.lineno:
                    break
        raise ValueError(f"{name.id} has no unconditional top-level assignment before line {name.lineno}.")

    def _analyze_statement(self, node: ast.stmt) -> Statement:
        import_time_nodes = set(_walk_import_time(node))
        imports: list[Import] = []
        bound_names = _find_bound_names([node])
        for child in ast.walk(node):
            if isinstance(child, ast.Import | ast.ImportFrom):
                imports += self._list_imports(child, child in import_time_nodes)
            elif isinstance(child, ast.Global):
                bound_names.update(child.names)
        import_time_names = {child.id for child in import_time_nodes if isinstance(child, ast.Name)}
        return Statement(node, bound_names, imports, list(_find_references(node, set())), import_time_names)

    def _list_imports(self, node: ast.Import | ast.ImportFrom, at_import_time: bool) -> Iterator[Import]:
        for alias in node.names:
            if isinstance(node, ast.Import):
                module, path = alias.name, alias.name.split(".")[: None if alias.asname else 1]
            else:
                module = resolve_module_name("." * node.level + (node.module or ""), self.package)
                path = [*module.split("."), alias.name]
            yield Import(module, alias.asname or path[-1], tuple(path), node.lineno, at_import_time)

    def _is_side_effect(self, node: ast.AST) -> bool:
        match node:
            case ast.Attribute() | ast.Subscript():
                return not isinstance(node.ctx, ast.Load)
            case ast.Expr(value=ast.Call()) | ast.With() | ast.For() | ast.While():
                return True
            case ast.AugAssign():
                return self.qualify_name(node.target) != "__all__"
            case ast.Call():
                callables = [node.func]
            case _:
                callables = [
                    item for item in getattr(node, "decorator_list", []) if not isinstance(item, ast.Call)
                ]
        is_pure = all(PURE_CALLABLES.fullmatch(self.qualify_name(item)) for item in callables)
        return not is_pure or self.registers_subclasses(node)


def resolve_module_name(name: str, package: str) -> str:
    """Return the absolute form of `name`, or `name` unchanged if it points outside `package`."""
    try:
        return resolve_name(name, package)
    except ImportError:
        return name


def _split_statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Yield the statements that an import executes, with one name in each import statement."""
    for node in body:
        match node:
            case ast.If() if ast.unparse(node.test) in ("__name__ == '__main__'", "'__main__' == __name__"):
                yield from _split_statements(node.orelse)
            case ast.Import():
                yield from (ast.copy_location(ast.Import([alias]), node) for alias in node.names)
            case ast.ImportFrom():
                for alias in node.names:
                    yield ast.copy_location(ast.ImportFrom(node.module, [alias], node.level), node)
            case _ if not _is_no_op(node):
                yield node


def _get_name_path(node: ast.AST) -> NamePath:
    if isinstance(node, ast.Attribute) and (prefix := _get_name_path(node.value)):
        return (*prefix, node.attr)
    return (node.id,) if isinstance(node, ast.Name) else ()


def _get_function_body(node: ast.AST) -> list[Any]:
    if not isinstance(node, FUNCTION_NODES):
        return []
    return node.body if isinstance(node.body, list) else [node.body]


def _walk_import_time(node: ast.AST) -> Iterator[ast.AST]:
    """Yield `node` and its descendants outside function bodies."""
    yield node
    body = _get_function_body(node)
    for child in ast.iter_child_nodes(node):
        if child not in body:
            yield from _walk_import_time(child)


def _find_bound_names(nodes: list[Any]) -> set[str]:
    """Return the names that `nodes` bind or delete in their own scope."""
    names = set()
    for node in nodes:
        match node:
            case ast.Name(ctx=ast.Store() | ast.Del()):
                names.add(node.id)
            case ast.alias():
                names.add(node.asname or node.name.partition(".")[0])
            case ast.comprehension():
                names |= _find_bound_names(node.ifs)
                continue
            case _ if name := getattr(node, "name", None) or getattr(node, "rest", None):
                names |= {name} if isinstance(name, str) else set()
        if not isinstance(node, (*DEFINITION_NODES, ast.Lambda)):
            names |= _find_bound_names(list(ast.iter_child_nodes(node)))
    return names


def _find_references(node: ast.AST, local_names: set[str]) -> Iterator[tuple[NamePath, bool]]:
    """Yield each maximal dotted name under `node`, with whether it can be a global name."""
    if path := _get_name_path(node):
        yield path, path[0] not in local_names
        return
    inner_nodes, inner_names = _get_function_body(node), local_names
    if isinstance(node, FUNCTION_NODES):
        parameters = {child.arg for child in ast.iter_child_nodes(node.args) if isinstance(child, ast.arg)}
        global_names = [child.names for child in ast.walk(node) if isinstance(child, ast.Global)]
        inner_names = (local_names | parameters | _find_bound_names(inner_nodes)).difference(*global_names)
    elif isinstance(node, COMPREHENSION_NODES):
        # The first iterable is evaluated in the enclosing scope.
        yield from _find_references(node.generators[0].iter, local_names)
        inner_nodes = list(ast.iter_child_nodes(node))
        inner_names = local_names | _find_bound_names([generator.target for generator in node.generators])
    for child in ast.iter_child_nodes(node):
        yield from _find_references(child, inner_names if child in inner_nodes else local_names)


def _is_no_op(node: Any) -> bool:
    """Return whether `node` is `pass`, `...` or a docstring."""
    return isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))


def _serialize_statement(statement: Statement) -> str:
    if statement.is_import:  # `import a.b` and `import a.c` both bind `a` to `a`.
        return f"{statement.imports[0].alias}={'.'.join(statement.imports[0].path)}"
    return _serialize_node(statement.node)


def _serialize_node(node: Any) -> str:
    """Like `ast.dump`, but without docstrings, and the same on every supported Python."""
    if isinstance(node, list):
        return ",".join(_serialize_node(child) for child in node if not _is_no_op(child))
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = dict(ast.iter_fields(node))
    if isinstance(node, ast.JoinedStr):  # Python 3.12.1 puts empty constants in format specifications.
        fields["values"] = [part for part in node.values if getattr(part, "value", None) != ""]
    # Fields that a newer Python adds, such as `default_value`, are empty in code that an older one accepts.
    texts = {
        name: _serialize_node(value)
        for name, value in sorted(fields.items())
        if value is not None and name not in IGNORED_FIELDS
    }
    return f"{type(node).__name__}({' '.join(f'{name}=[{text}]' for name, text in texts.items() if text)})"
