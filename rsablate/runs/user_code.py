"""The digest of the user code that a run's `_target_` values can reach, computed without executing it.

Every module that the targets import contributes its side effects, and a definition counts once a target or
a hashed statement refers to it. Where reachability cannot be determined, the complete file is hashed.
"""

import ast
import hashlib
import importlib
import re
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path

from rsablate.errors import UserError
from rsablate.files import compute_digest, write_atomically
from rsablate.runs.source_file import Import, NamePath, SourceFile, Statement, resolve_module_name

# A YAML file may name one of their classes; an upgrade is recorded with a run but does not change its id.
FRAMEWORKS = {"hydra", "lightning", "omegaconf", "torch", "torchvision"}
NAMESPACE_FUNCTIONS = {"eval", "exec", "globals", "locals", "vars"}
IMPORT_FUNCTIONS = {"__import__", "importlib.__import__", "importlib.import_module"}
# These load Python code from a location that is known only at run time.
DYNAMIC_LOADERS = re.compile(
    r"runpy\.run_\w+|pydoc\.locate|pkgutil\.resolve_name"
    r"|importlib\.(util\.(spec_from_\w+|module_from_spec)|machinery\.\w+Loader)"
)
# These may load code that no import statement could replace, so they are reported and not rejected.
OPAQUE_LOADERS = re.compile(
    r"exec|ctypes\.(CDLL|cdll\..+)|hydra\.utils\.(call|instantiate|get_(class|method|object))"
    r"|torch\.(hub\.load|ops\.load_library|utils\.cpp_extension\.load)"
)


@dataclass(frozen=True)
class UserCode:
    """The user code of one run.

    Attributes:
        digest: SHA-256 of the reachable code, or None if no target is user code.
        files: The content of each imported file, keyed by its POSIX path relative to the import root.
        builtin_names: The built-in definitions that the code uses, such as `rsablate.models.blocks.Conv`.
        unresolved_imports: `FILE, line N: DESCRIPTION` for each import that is tolerated but not hashed:
            a missing module that is imported conditionally or in a function, or a call in `OPAQUE_LOADERS`.
    """

    digest: str | None
    files: Mapping[str, bytes]
    builtin_names: tuple[str, ...]
    unresolved_imports: tuple[str, ...]


def analyze_user_code(targets: Iterable[str], is_builtin: Callable[[str], bool]) -> UserCode:
    """Hash the definitions that `targets` can reach through `sys.path`.

    Args:
        targets: `_target_` values. Those in the standard library or in `FRAMEWORKS` are ignored.
        is_builtin: Given `MODULE.NAME` for a top-level name in the rsablate package, returns whether it is
            built in. Any other definition in the package is user code.

    Raises:
        UserError: For a syntax error, a missing target, a missing module that is imported unconditionally,
            or an import or `sys.path` entry that is computed at run time.
    """
    sorted_targets = sorted(set(targets))
    fallback_directories: list[str] = []
    while True:
        analysis = _ReachabilityAnalysis(sorted_targets, is_builtin, fallback_directories)
        user_code = analysis.compute_result()
        new_directories = sorted(analysis.added_directories.difference(fallback_directories))
        if not new_directories:
            break
        # An import may have been visited before the function that puts its directory on `sys.path`.
        fallback_directories += new_directories
    if analysis.errors:
        raise UserError(analysis.errors[0])
    return user_code


def write_user_code(user_code: UserCode, output_directory: Path) -> None:
    """Write `user_code.files` so that they can be imported with `--config-dir output_directory`."""
    for relative_path, content in user_code.files.items():
        with write_atomically(output_directory / relative_path) as temporary_path:
            temporary_path.write_bytes(content)


def clear_source_cache() -> None:
    """Make the next analysis read every file again, as a new process would."""
    _read_file.cache_clear()
    _parse_file.cache_clear()
    importlib.invalidate_caches()


# Read once a process, like the import itself, so that an edit cannot separate the id from the loaded code.
@cache
def _read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"The module file {path} cannot be read: {error.strerror}.") from error


@cache
def _parse_file(path: Path, package: str) -> SourceFile:
    """Parse the file at `path`. A compiled module has no statements."""
    return SourceFile(_read_file(path) if path.suffix == ".py" else b"", path, package)


def _is_installed(path: Path) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


@dataclass(eq=False)
class _Module:
    """A module that exists. `file` is None for a namespace package and for an external module."""

    name: str
    file: SourceFile | None = None
    directories: tuple[str, ...] = ()
    is_external: bool = False

    @property
    def statements(self) -> list[Statement]:
        return self.file.statements if self.file else []

    @property
    def bindings(self) -> dict[str, list[Statement]]:
        return self.file.bindings if self.file else {}

    @property
    def relative_path(self) -> str:
        assert self.file is not None
        return "/".join([*self.name.split(".")[: None if self.directories else -1], self.file.path.name])


class _ReachabilityAnalysis:
    """One traversal from `targets`, which searches `fallback_directories` after `sys.path`."""

    def __init__(
        self, targets: list[str], is_builtin: Callable[[str], bool], fallback_directories: list[str]
    ) -> None:
        self.targets, self.is_builtin = targets, is_builtin
        self.target_packages = {target.partition(".")[0] for target in targets}
        self.search_path = [*sys.path, *fallback_directories]
        self.added_directories: set[str] = set()
        self.modules: dict[str, _Module | None] = {}
        self.imported: dict[_Module, SourceFile] = {}
        self.included: set[Statement] = set()
        self.pending: deque[tuple[_Module, Statement]] = deque()
        self.visited: set[tuple[_Module, NamePath]] = set()
        # The name prefixes of the modules that are hashed completely; "" selects every imported module.
        self.complete_prefixes: set[str] = set()
        self.includes_subclasses = False
        self.builtin_names: set[str] = set()
        self.unresolved_imports: set[str] = set()
        self.errors: list[str] = []

    def compute_result(self) -> UserCode:
        for target in self.targets:
            self._follow_target(target)
        while self._include_unnamed_statements():
            while self.pending:
                self._follow_statement(*self.pending.popleft())
        content, files, side_effect_order = {}, {}, []
        for module, file in self.imported.items():
            source = files[module.relative_path] = _read_file(file.path)
            if file.path.suffix != ".py":
                content[module.name] = [hashlib.sha256(source).hexdigest()]
            elif statements := file.serialize_statements(self.included):
                content[module.name] = statements
            if any(statement.has_side_effect for statement in file.statements):
                side_effect_order.append(module.name)
        return UserCode(
            compute_digest([content, side_effect_order]) if content else None,
            dict(sorted(files.items())),
            tuple(sorted(self.builtin_names)),
            tuple(sorted(self.unresolved_imports)),
        )

    def _include_unnamed_statements(self) -> bool:
        """Include what is reachable without being named, and return whether any statement is pending."""
        for module in list(self.imported):
            if f"{module.name}.".startswith(tuple(self.complete_prefixes)):
                self._include_module(module)
            for statement in module.statements if self.includes_subclasses else []:
                if any(isinstance(node, ast.ClassDef) and node.bases for node in ast.walk(statement.node)):
                    self._include_statement(module, statement)
        return bool(self.pending)

    def _find_module(self, name: str) -> _Module | None:
        """Locate the module `name` without executing it or its parent packages."""
        if name not in self.modules:
            package, _, leaf = name.rpartition(".")
            parent = self._find_module(package) if package else None
            spec = None
            if name in FRAMEWORKS or (parent and parent.is_external):
                return self.modules.setdefault(name, _Module(name, is_external=True))
            if parent:
                spec = PathFinder.find_spec(leaf, list(parent.directories))
            elif name.isidentifier():
                if name not in sys.modules and name not in sys.builtin_module_names:
                    spec = PathFinder.find_spec(name, self.search_path)
                with suppress(ValueError):  # Raised for a loaded module without a spec, such as `__main__`.
                    spec = spec or find_spec(name)  # This also asks the finders of editable installs.
            self.modules[name] = self._classify_module(name, spec) if spec else None
        return self.modules[name]

    def _classify_module(self, name: str, spec: ModuleSpec) -> _Module:
        directories = tuple(spec.submodule_search_locations or ())
        if not spec.has_location:
            return _Module(name, None, directories, is_external=spec.origin is not None or not directories)
        path, root = Path(str(spec.origin)).absolute(), name.partition(".")[0]
        # The name alone is not sufficient: a user's module may have that of a standard module.
        if root in sys.stdlib_module_names and path.resolve().is_relative_to(Path(sys.base_prefix).resolve()):
            return _Module(name, is_external=True)
        if _is_installed(path) and (root not in {"rsablate", *self.target_packages} or path.suffix != ".py"):
            return _Module(name, is_external=True)
        return _Module(name, _parse_file(path, name if directories else name.rpartition(".")[0]), directories)

    def _is_builtin_name(self, module: _Module, name: str) -> bool:
        in_package = module.name.partition(".")[0] == "rsablate"
        return in_package and name in module.bindings and self.is_builtin(f"{module.name}.{name}")

    def _is_builtin_module(self, module: _Module) -> bool:
        if module.directories:
            return module.name.partition(".")[0] == "rsablate"
        return any(self._is_builtin_name(module, name) for name in module.bindings)

    def _import_module(self, name: str) -> _Module | None:
        """Register the module `name` and its parent packages as imported, and return it if it exists."""
        if package := name.rpartition(".")[0]:
            self._import_module(package)
        module = self._find_module(name)
        if module and not self._is_builtin_module(module):
            self._include_side_effects(module)
        return module

    def _include_side_effects(self, module: _Module) -> None:
        if module.file is None or module in self.imported:
            return
        self.imported[module] = module.file
        for statement in module.statements:
            if statement.has_side_effect:
                self._extend_search_path(module, statement)
                self._include_statement(module, statement)
            for item in statement.imports:
                if item.at_import_time:
                    self._follow_import(module, item, is_required=statement.is_import)

    def _follow_import(self, module: _Module, item: Import, is_required: bool) -> None:
        if self._import_module(item.module):
            self._import_module(".".join(item.path))  # `from package import submodule`
        else:
            hint = "Install it, or put it in the --config-dir directory or on PYTHONPATH."
            problem = f"the module {item.module} cannot be found"
            self._report_import(module, item.line, problem, hint if is_required else None)

    def _report_import(self, module: _Module, line: int, problem: str, hint: str | None = None) -> None:
        """Record an import that cannot be followed: as an error if a `hint` says how to correct it."""
        assert module.file is not None
        if hint and not _is_installed(module.file.path):
            self.errors.append(f"{module.file.path}, line {line}: {problem}. {hint}")
        else:
            self.unresolved_imports.add(f"{module.relative_path}, line {line}: {problem}")

    def _follow_target(self, target: str) -> None:
        name, *attributes = target.split(".")
        while attributes and self._find_module(f"{name}.{attributes[0]}"):
            name = f"{name}.{attributes.pop(0)}"
        module = self._import_module(name)
        if module is None:
            hint = f"Put {name}.py in the --config-dir directory."
            self.errors.append(f"_target_: {target} cannot be imported. {hint}")
        elif attributes and not self._may_define_name(module, attributes[0]):
            hint = (
                f"Define {attributes[0]} in {module.file.path if module.file else name}, or correct the name."
            )
            self.errors.append(f"_target_: {target} cannot be imported. {hint}")
        elif not (attributes and self._is_builtin_name(module, attributes[0])):
            self._follow_path(tuple(target.split(".")))

    def _may_define_name(self, module: _Module, name: str) -> bool:
        return (
            module.is_external
            or (module.file is not None and module.file.path.suffix != ".py")
            or not {name, "*", "__getattr__"}.isdisjoint(module.bindings)
            or any(statement.has_side_effect for statement in module.statements)
        )

    def _follow_path(self, path: NamePath) -> None:
        """Include what the absolute dotted name `path` refers to."""
        if module := self._import_module(path[0]):
            self._follow_attribute(module, path[1:])

    def _follow_attribute(self, module: _Module, path: NamePath) -> None:
        if module.is_external:
            return
        submodule = self._import_module(f"{module.name}.{path[0]}") if path else None
        if submodule:
            self._follow_attribute(submodule, path[1:])
        if not (path and self._follow_global(module, path)) and not submodule:
            self._include_module(module)

    def _follow_global(self, module: _Module, path: NamePath) -> bool:
        """Include each statement that may bind `path[0]` in `module`, and return whether there is one."""
        name = path[0]
        if self._is_builtin_name(module, name):
            self.builtin_names.add(f"{module.name}.{name}")
            return True
        bindings = module.bindings.get(name, [])
        star_imports = [
            (statement, source)
            for statement, source in self._list_star_imports(module)
            if self._may_export_name(source, name, {module})
        ]
        # `path` is truncated so that the traversal terminates on a cycle of aliases that lengthens it.
        if (key := (module, path[:8])) not in self.visited:
            self.visited.add(key)
            for statement in bindings:
                self._include_statement(module, statement)
                self._follow_aliases(statement, path)
            for statement, source in star_imports:
                self._include_statement(module, statement)
                self._follow_global(source, path)
                if submodule := source.directories and self._import_module(f"{source.name}.{name}"):
                    self._follow_attribute(submodule, path[1:])
                if len(bindings) + len(star_imports) > 1:  # `__all__` decides which binding applies.
                    self._follow_global(source, ("__all__",))
        return bool(bindings or star_imports)

    def _list_star_imports(self, module: _Module) -> Iterator[tuple[Statement, _Module]]:
        for statement in module.bindings.get("*", []):
            for item in statement.imports:
                if item.alias == "*" and (source := self._find_module(item.module)):
                    yield statement, source

    def _may_export_name(self, module: _Module, name: str, visited: set[_Module]) -> bool:
        if module in visited:
            return False
        visited.add(module)
        if module.is_external or name in module.bindings or self._find_module(f"{module.name}.{name}"):
            return True
        return any(
            self._may_export_name(source, name, visited) for _, source in self._list_star_imports(module)
        )

    def _follow_aliases(self, statement: Statement, path: NamePath) -> None:
        for item in statement.imports:
            if item.alias == path[0]:
                self._follow_path(item.path + path[1:])

    def _include_module(self, module: _Module) -> None:
        """Include every name in `module`, and in those of its submodules that are imported."""
        if module.is_external or (module, ()) in self.visited:
            return
        self.visited.add((module, ()))
        self.complete_prefixes.add(f"{module.name}.")
        is_builtin = self._is_builtin_module(module)
        if is_builtin and module.directories:
            self.builtin_names.add(module.name)
            return
        for statement in module.statements:
            if not is_builtin:
                self._include_statement(module, statement)
            if not (is_builtin and statement.is_import):
                for name in sorted(statement.bound_names - {"*"}):
                    self._follow_global(module, (name,))
        for _, source in self._list_star_imports(module):
            self._include_module(source)

    def _include_statement(self, module: _Module, statement: Statement) -> None:
        if statement not in self.included:
            self.included.add(statement)
            self.pending.append((module, statement))

    def _follow_statement(self, module: _Module, statement: Statement) -> None:
        if statement.is_import:
            return
        self._include_side_effects(module)  # A user's definition may be in a built-in file.
        self._extend_search_path(module, statement)
        for item in statement.imports:
            self._follow_import(module, item, is_required=False)
        for path, is_global in statement.references:
            self._follow_aliases(statement, path)
            if is_global and not self._follow_global(module, path) and path[0] in NAMESPACE_FUNCTIONS:
                self._include_module(module)
        callees = {node.func for node in ast.walk(statement.node) if isinstance(node, ast.Call)}
        for node in ast.walk(statement.node):
            self._follow_dynamic_access(module, node, node in callees)

    def _follow_dynamic_access(self, module: _Module, node: ast.AST, is_callee: bool) -> None:
        """Handle `node` if it reaches code other than through a name or an import statement."""
        file = self.imported[module]
        name, line = file.qualify_name(node), getattr(node, "lineno", 0)
        if file.registers_subclasses(node):
            self.includes_subclasses = True
        elif name in ("sys.modules", "inspect.getmodule") or name.endswith((".__globals__", ".f_globals")):
            self.complete_prefixes.add("")
        elif DYNAMIC_LOADERS.fullmatch(name) or (name in IMPORT_FUNCTIONS and not is_callee):
            self._reject_computed_import(module, line, name)
        elif OPAQUE_LOADERS.fullmatch(name):
            self._report_import(module, line, f"the code that {name} loads is not hashed")
        elif isinstance(node, ast.Call) and file.qualify_name(node.func) in IMPORT_FUNCTIONS:
            self._follow_import_call(module, node)

    def _follow_import_call(self, module: _Module, call: ast.Call) -> None:
        file = self.imported[module]
        function_name = file.qualify_name(call.func)
        constants = {"__package__": file.package, "__name__": module.name}
        arguments = [
            node.value if isinstance(node, ast.Constant) else constants.get(file.qualify_name(node))
            for node in [
                *call.args,
                *(keyword.value for keyword in sorted(call.keywords, key=lambda item: item.arg or "")),
            ]
        ]
        match arguments:
            case [str(name)]:
                pass
            case [str(name), str(package)] if function_name == "importlib.import_module":
                name = resolve_module_name(name, package)
            case _:
                self._reject_computed_import(module, call.lineno, function_name)
                return
        path = tuple(name.split("."))
        self._follow_import(module, Import(name, "", path, call.lineno, False), is_required=False)
        self._follow_path(path if function_name == "importlib.import_module" else path[:1])

    def _reject_computed_import(self, module: _Module, line: int, function_name: str) -> None:
        problem = f"the module that {function_name} loads is known only at run time, so it cannot be hashed"
        hint = "Use an import statement, or importlib.import_module with a string literal."
        self._report_import(module, line, problem, hint)
        # The user cannot correct an installed package, so all of its modules are hashed instead.
        package = self._find_module(module.name.partition(".")[0])
        if package and package.name != "rsablate" and _is_installed(self.imported[module].path):
            for directory in package.directories:
                for path in sorted(Path(directory).rglob("*.py"), key=Path.as_posix):
                    parts = path.relative_to(directory).with_suffix("").parts
                    self._follow_path((package.name, *(part for part in parts if part != "__init__")))

    def _extend_search_path(self, module: _Module, statement: Statement) -> None:
        file = self.imported[module]
        for expression, is_prepended in file.find_search_path_entries(statement):
            try:
                value = file.evaluate_path(expression)
                paths = [Path(entry).absolute() for entry in (value if isinstance(value, list) else [value])]
            except (AttributeError, LookupError, TypeError, ValueError):
                problem = f"the sys.path entry {ast.unparse(expression)} is known only at run time"
                hint = "Write it as a string literal or in terms of __file__, or use PYTHONPATH instead."
                self._report_import(module, expression.lineno, problem, hint)
                continue
            directories = [str(path) for path in paths if str(path) not in self.added_directories]
            self.added_directories.update(directories)
            index = 0 if is_prepended else len(self.search_path)
            self.search_path[index:index] = directories
