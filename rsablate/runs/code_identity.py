"""The code that a run uses: the digest of user code, and the revisions of built-in modules."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from rsablate.errors import UserError
from rsablate.files import compute_digest
from rsablate.models.slots import get_slot_names, resolve_options
from rsablate.runs.user_code import UserCode, analyze_user_code
from rsablate.targets import find_targets, import_target


@dataclass(frozen=True)
class CodeIdentity:
    user_code: UserCode
    # The revisions above 1, by class or function name, so that moving a built-in module changes nothing.
    revisions: dict[str, int]

    @property
    def digest(self) -> str:
        return compute_digest([self.user_code.digest, self.revisions])


def identify_code(targets: Iterable[str]) -> CodeIdentity:
    """Return the identity of the code that `targets` reach. Imports only modules inside rsablate.

    A target is built in if it is in rsablate and declares a `revision`. Any other is user code.
    """
    targets = set(targets)
    definitions = {target: _import_definition(target) for target in targets if target.startswith("rsablate.")}
    builtin_targets = {target for target, definition in definitions.items() if _get_revision(definition)}
    edited_modules = {
        getattr(definitions[target], "__module__", None) for target in definitions.keys() - builtin_targets
    }
    user_code = analyze_user_code(targets - builtin_targets, partial(_is_builtin, edited_modules))
    revisions = {
        name.rpartition(".")[2]: revision
        for name in sorted([*builtin_targets, *user_code.builtin_names])
        if (revision := _get_revision(_find_definition(name))) not in (None, 1)
    }
    return CodeIdentity(user_code, revisions)


def list_slot_targets(settings: Mapping[str, Any], *, inference_only: bool = False) -> list[str]:
    """Return every `_target_` in the slots of `settings`; see `get_slot_names` for `inference_only`."""
    options = resolve_options(settings, get_slot_names(inference_only=inference_only))
    return list(find_targets([option.config for option in options.values()]))


def hash_inference_code(settings: Mapping[str, Any]) -> str:
    """Return the digest of the current code of the detector that `settings` describe."""
    return identify_code(list_slot_targets(settings, inference_only=True)).digest


def _is_builtin(edited_modules: set[str | None], name: str) -> bool:
    """In a module of rsablate that defines a user's target, only definitions with a revision are built in."""
    if not edited_modules:
        return True
    module, definition = name.rpartition(".")[0], _find_definition(name)
    defining_module = getattr(definition, "__module__", module)
    if edited_modules.isdisjoint([module, defining_module]):
        return True
    return defining_module == module and _get_revision(definition) is not None


def _get_revision(definition: Any) -> int | None:
    # An inherited revision does not count: a user's subclass of a built-in module has one.
    revision = getattr(definition, "__dict__", {}).get("revision")
    return revision if isinstance(revision, int) else None


def _import_definition(target: str) -> Any:
    try:
        return import_target(target)
    except (ImportError, AttributeError) as error:
        raise UserError(f"_target_: {target} cannot be imported: {error}.") from error


def _find_definition(name: str) -> Any:
    """Return None for a name that exists only in the source, such as an import under TYPE_CHECKING."""
    with suppress(UserError):
        return _import_definition(name)
