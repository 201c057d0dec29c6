"""The digest changes with the user code that a target can reach, and with nothing else."""

import subprocess
import sys
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.util import spec_from_file_location
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rsablate.errors import UserError
from rsablate.runs.user_code import analyze_user_code, clear_source_cache, write_user_code

# In a source file, RELEVANT marks a value that must change the digest, and UNRELATED one that must not.
HELPER = "def scale(): return RELEVANT\ndef unused(): return UNRELATED\n"
DYNAMIC_HELPER = "def scale(): return RELEVANT\n"
GOLDEN_SOURCE = '''
"""Syntax whose tree differs between Python versions."""
import math, tomllib
from dataclasses import dataclass
try:
    from compression import zstd
except ImportError:
    zstd = None
type Pair[T] = tuple[T, T]
TABLE = {"é": 1e-3, b"x": 2j, **{}}
TABLE["k"] = u"v"

@dataclass
class Gate[T]:
    size: Pair[int] = (0, 1)
    async def forward(self, x, /, *args, width=3, digits, **options):
        match x:
            case [1, *rest] | {"k": None, **rest}:
                return [lambda y=y: -y for y in rest if y]
        text = f"{x:{width}.{digits}f} {x!r:>8} {x:{width}} {x=} {x:} {{a}}" "b" f""
        return text, math.pi, TABLE, zstd, tomllib, x[..., 1:]
'''
GOLDEN_DIGEST = "d9579d3006553917ac33b00b4a0cf3f24b0e570721e04637e45af02e45b3802f"


def is_builtin(name):
    return "custom" not in name.lower()


@pytest.fixture
def analyze_files(tmp_path, monkeypatch):
    """Analyze `files` in a new directory that is on `sys.path`. A string is the source of `gate.py`."""
    original_path, indices = list(sys.path), count()

    def analyze(files, target="gate.Gate", subdirectory="."):
        directory = tmp_path / str(next(indices))
        for name, source in ({"gate.py": files} if isinstance(files, str) else files).items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_bytes(source.encode())
        monkeypatch.setattr(sys, "path", [str(directory / subdirectory), *original_path])
        return analyze_user_code([target], is_builtin)

    yield analyze
    clear_source_cache()


def assert_reachability(analyze_files, files, **options):
    def compute_digest(relevant, unrelated):
        edited = {
            name: source.replace("RELEVANT", relevant).replace("UNRELATED", unrelated)
            for name, source in files.items()
        }
        return analyze_files(edited, **options).digest

    baseline = compute_digest("1", "1")
    assert compute_digest("2", "1") != baseline
    assert compute_digest("1", "2") == baseline


@pytest.mark.parametrize(
    "source",
    [
        HELPER + "class Gate:\n def forward(self): return scale()",
        HELPER + "def Gate(scale=scale): return scale",
        HELPER + "def Gate(unused): return [scale for scale in scale()], unused",
        HELPER + "def Gate():\n unused = scale()\n return [unused for unused in unused]",
        HELPER + "def Gate():\n global scale\n scale = scale()",
        "class Base: size = RELEVANT\nclass Other(Base): size = UNRELATED\nclass Gate(Base): pass",
        "def wrap(cls): return RELEVANT\n@wrap\nclass Gate: pass",
        "A, B = RELEVANT, 0\nC = UNRELATED\nD = A\nclass Gate: size = D",
        "if True:\n A = RELEVANT\nif True:\n B = UNRELATED\nclass Gate: size = A",
        "class Gate: pass\nGate.scale = RELEVANT\nif __name__ == '__main__':\n Gate.scale = UNRELATED",
        "class Gate: pass\nif __name__ == '__main__': pass\nelse: Gate.scale = RELEVANT",
        "CONFIG = {}\nalias = CONFIG\nalias['k'] = RELEVANT\nclass Gate: config = CONFIG",
        "SIZES = []\nalias = SIZES\nalias += [RELEVANT]\nclass Gate: sizes = SIZES",
        "CONFIG = {}\nvalue = CONFIG.setdefault('k', RELEVANT)\nclass Gate: config = CONFIG",
        "import torch\ntorch.manual_seed(RELEVANT)\nclass Gate: pass",
        "R = []\ndef register(cls): R.append(cls)\n@register\nclass A: size = RELEVANT\nclass Gate: r = R",
        "R = []\nclass Base:\n def __init_subclass__(cls): R.append(cls)\n"
        "class A(Base): size = RELEVANT\nclass Gate: r = R\ndef unused(): return UNRELATED",
        "class Meta(type): pass\nclass Gate(metaclass=Meta): pass\nclass A(Gate): size = RELEVANT",
        DYNAMIC_HELPER + "def Gate(name): return globals()[name]",
        DYNAMIC_HELPER + "def Gate(name): return eval(name)",
        "assert RELEVANT\ndef Gate(name): return eval(name)",
        "def configure():\n global SIZE\n SIZE = RELEVANT\ndef Gate(): return SIZE",
        "class Gate:\n def build(cls): return cls.__subclasses__()\nclass A(Gate): size = RELEVANT",
        "import abc\nclass Gate(metaclass=abc.ABCMeta): size = RELEVANT\nclass A(Gate): size = UNRELATED",
        "A = [0, 0]\nB = (x for x in A)\nfor _ in B: RELEVANT + 1\ndef Gate(): return B",
        DYNAMIC_HELPER + "import sys\ndef Gate(name): return getattr(sys.modules[__name__], name)",
        DYNAMIC_HELPER + "def __getattr__(name): return scale",
        HELPER + "def Gate(model): return model.eval(), scale",
    ],
)
def test_reachability_within_one_file(analyze_files, source):
    assert_reachability(analyze_files, {"gate.py": source})


@pytest.mark.parametrize(
    ("source", "helper"),
    [
        ("from parts import scale, unused\nGate = scale", HELPER),
        ("from parts import scale as Gate", HELPER),
        ("import parts as alias\nGate = alias.scale", HELPER),
        ("from parts import *\nGate = scale", HELPER + "from gate import *"),
        ("def Gate():\n import parts\n return parts.scale()", HELPER),
        (
            "try:\n from absent import scale\nexcept ImportError:\n from parts import scale\nGate = scale",
            HELPER,
        ),
        ("import parts\ndef Gate(name): return getattr(parts, name)", DYNAMIC_HELPER),
        ("from parts import *\ndef Gate(name): return eval(name)", DYNAMIC_HELPER),
        ("from parts import scale\ndef Gate(name): return eval(name)", HELPER),
        ("import parts, sys\ndef Gate(name): return sys.modules[name]", DYNAMIC_HELPER),
        ("from importlib import import_module\ndef Gate(): return import_module('parts')", DYNAMIC_HELPER),
        ("def Gate(): return __import__('parts')", DYNAMIC_HELPER),
        ("import parts\nclass Gate: pass", "import torch\ntorch.nn.SiLU.forward = RELEVANT\nA = UNRELATED"),
        ("A1 = 0\nfrom parts import *\nGate = A1", "A1 = A2 = 1\n__all__ = ['ARELEVANT']"),
    ],
)
def test_reachability_across_files(analyze_files, source, helper):
    assert_reachability(analyze_files, {"gate.py": source, "parts.py": helper})


@pytest.mark.parametrize("initializer", [{}, {"kit/__init__.py": "", "kit/sub/__init__.py": ""}])
@pytest.mark.parametrize(
    ("source", "helper"),
    [
        ("from ..parts import scale as Gate", HELPER),
        ("from .. import parts\nGate = parts.scale", HELPER),
        ("import kit.parts\nGate = kit.parts.scale", HELPER),
        ("import kit.parts\nfrom kit import *\nGate = parts.scale", HELPER),
        ("import kit.parts\nGate = [kit]", "from deep import scale"),
        ("import importlib\nGate = importlib.import_module('..parts', package=__package__)", DYNAMIC_HELPER),
    ],
)
def test_reachability_in_regular_and_namespace_packages(analyze_files, initializer, source, helper):
    files = {**initializer, "kit/sub/gate.py": source, "kit/parts.py": helper, "deep.py": HELPER}
    assert_reachability(analyze_files, files, target="kit.sub.gate.Gate")


@pytest.mark.parametrize(
    ("statement", "shadows"),
    [
        ("sys.path.insert(0, os.path.join(os.path.dirname(__file__), 'lib'))", True),
        (
            "ROOT = Path(__file__).resolve()\nROOT = ROOT.parents[0]\nsys.path.append(str(ROOT / 'lib'))",
            False,
        ),
        ("sys.path = [f'{Path(__file__).parent}/lib'] + sys.path", True),
        ("sys.path += [os.path.dirname(__file__) + '/lib']", False),
    ],
)
def test_directory_added_to_sys_path_is_searched(analyze_files, statement, shadows):
    source = f"import os, sys\nfrom pathlib import Path\n{statement}\nfrom parts import scale as Gate"
    assert_reachability(analyze_files, {"gate.py": source, "lib/parts.py": HELPER})
    first, second = ("lib/parts.py", "parts.py") if shadows else ("parts.py", "lib/parts.py")
    assert_reachability(analyze_files, {"gate.py": source, first: HELPER, second: "scale = UNRELATED"})


def test_import_before_sys_path_insert_is_not_shadowed(analyze_files):
    source = (
        "import os, sys, parts\nsys.path.insert(0, os.path.dirname(__file__) + '/lib')\nGate = parts.scale"
    )
    files = {"gate.py": source, "parts.py": HELPER, "lib/parts.py": "scale = UNRELATED"}
    assert_reachability(analyze_files, files)


def test_directory_added_to_sys_path_in_a_function_is_searched(analyze_files):
    source = (
        "import os, sys\ndef extend_path(): sys.path.append(os.path.dirname(__file__) + '/lib')\n"
        "def Gate():\n extend_path()\n from parts import scale\n return scale"
    )
    assert_reachability(analyze_files, {"gate.py": source, "lib/parts.py": HELPER})


def test_loaded_module_takes_precedence_over_sys_path(analyze_files):
    assert list(
        analyze_files({"gate.py": "from hypothesis import given as Gate", "hypothesis.py": ""}).files
    ) == ["gate.py"]


def test_module_with_standard_library_name_is_hashed(analyze_files):
    assert_reachability(analyze_files, {"gate.py": "from this import scale as Gate", "this.py": HELPER})


def test_import_in_unreachable_function_is_not_followed(analyze_files):
    files = {"gate.py": "Gate = RELEVANT\ndef plot(): import parts", "parts.py": "print(UNRELATED)"}
    assert_reachability(analyze_files, files)


def test_helper_in_editable_install_is_hashed(analyze_files, tmp_path, monkeypatch):
    path = tmp_path / "editable.py"
    path.write_text("scale = 1")
    finder = SimpleNamespace(
        find_spec=lambda name, *_: spec_from_file_location(name, path) if name == "editable" else None
    )
    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path, finder])
    assert analyze_files("from editable import scale as Gate").files["editable.py"] == b"scale = 1"


def test_installed_package_is_hashed_only_if_it_holds_a_target(analyze_files):
    files = {
        "site-packages/kit/__init__.py": "import importlib, other\n"
        "def Gate(name): return importlib.import_module(name), other.size",
        "site-packages/kit/lazy.py": DYNAMIC_HELPER,
        "site-packages/other.py": "size = UNRELATED",
    }
    assert_reachability(analyze_files, files, target="kit.Gate", subdirectory="site-packages")


def test_compiled_extension_is_hashed_by_content(analyze_files):
    files = {"gate.py": "from kernel import Gate", f"kernel{EXTENSION_SUFFIXES[0]}": "\0RELEVANT"}
    assert_reachability(analyze_files, files)


BASELINE = """import torch
from torch import nn
SIZE = 2
def scale(x):
    return x * SIZE
class Gate(nn.Module):
    def forward(self, x):
        return torch.relu(scale(x))
"""


@pytest.mark.parametrize(
    "source",
    [
        "\ufeff" + BASELINE.replace("\n", "\r\n"),
        '"""Docstring."""\n# Comment\n' + BASELINE.replace("Module):", 'Module):\n    """Docstring."""'),
        BASELINE.replace("x * SIZE", "(\n x*SIZE\n)").replace("import nn", "import Tensor, nn"),
        BASELINE.replace("SIZE = 2\n", "") + "SIZE = 2\n__all__ = []\n__all__ += ['Gate']",
        BASELINE + "import os, torch.fft, parts\nfrom parts import *\nfrom torch import nn",
        BASELINE + "try:\n import absent\nexcept ImportError:\n absent = None",
        BASELINE + "class Conv(nn.Module):\n act = nn.SiLU()\n @staticmethod\n def f(): print(Gate)",
        BASELINE + "from dataclasses import dataclass\n@dataclass(frozen=True)\nclass Options: size: int",
        BASELINE + "@torch.no_grad()\ndef x(): return eval('1')",
    ],
)
def test_irrelevant_edit_keeps_digest(analyze_files, source):
    edited = analyze_files({"gate.py": source, "parts.py": "def unused(): pass"})
    assert edited.digest == analyze_files(BASELINE).digest


@pytest.mark.parametrize(
    ("prefix", "first", "second"),
    [
        ("", "A = 1", "A = 2"),
        ("", "def A(): return 1", "def A(): return 2"),
        ("B = 1", "A = B", "B = 2"),
        ("B = [1]", "A = B[0]", "B[0] = 2"),
        ("A = []", "A.append(1)", "A.append(2)"),
        ("", "A = 1", "from parts import *"),
        ("A = 1", "import patch_a", "import patch_b"),
    ],
)
def test_order_changes_digest_where_it_can_change_a_value(analyze_files, prefix, first, second):
    files = {"parts.py": "A = 2", "patch_a.py": "print(1)", "patch_b.py": "print(2)"}
    digests = {
        analyze_files({**files, "gate.py": "\n".join([prefix, *lines, "def Gate(): return A"])}).digest
        for lines in [(first, second), (second, first)]
    }
    assert len(digests) == 2


def test_digest_is_the_same_on_every_python_and_platform(analyze_files):
    assert analyze_files(GOLDEN_SOURCE).digest == GOLDEN_DIGEST


def test_builtin_and_framework_targets_are_not_user_code():
    targets = ["rsablate.models.blocks.Conv", "torch.nn.SiLU", "functools.partial"]
    user_code = analyze_user_code(targets, is_builtin)
    assert (user_code.digest, user_code.files, user_code.builtin_names) == (None, {}, ())


@pytest.mark.parametrize(
    "source",
    [
        "from rsablate.errors import UserError, make_unknown_name_error\nGate = UserError",
        "import rsablate.errors\nGate = rsablate.errors.UserError.args",
        "from rsablate.errors import *\nGate = UserError",
    ],
)
def test_builtin_definitions_are_listed_and_not_hashed(analyze_files, source):
    user_code = analyze_files(source)
    assert user_code.builtin_names == ("rsablate.errors.UserError",)
    assert list(user_code.files) == ["gate.py"]


def test_builtin_module_used_as_value_lists_its_definitions(analyze_files):
    names = analyze_files("import rsablate\nGate = [rsablate, rsablate.errors]").builtin_names
    assert {"rsablate", "rsablate.errors.UserError"} <= set(names)
    assert "rsablate.errors.sys" not in names


@pytest.mark.parametrize(
    ("target", "filename"), [("rsablate.custom.Gate", "custom.py"), ("rsablate.shipped.Custom", "shipped.py")]
)
def test_definition_added_to_rsablate_is_user_code(analyze_files, monkeypatch, target, filename):
    monkeypatch.delitem(sys.modules, "rsablate")
    files = {
        "__init__.py": "print(UNRELATED)",
        "shipped.py": "class Conv: size = UNRELATED\nclass Custom(Conv): pass\nCustom.size = RELEVANT",
        "custom.py": "from .shipped import Conv\nfrom .custom_parts import scale\nGate = Conv, scale",
        "custom_parts.py": HELPER,
    }

    def analyze_clone(files):
        user_code = analyze_files({f"rsablate/{name}": source for name, source in files.items()}, target)
        assert user_code.builtin_names == ("rsablate.shipped.Conv",)
        assert f"rsablate/{filename}" in user_code.files
        assert "rsablate/__init__.py" not in user_code.files
        return user_code

    assert_reachability(analyze_clone, files)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, r"_target_: gate.Gate cannot be imported. Put gate.py in the --config-dir"),
        ("class Other: pass", r"_target_: gate.Gate cannot be imported. Define Gate in .*gate.py"),
        ({"gate.py": "import parts\nGate = 1", "parts.py": "\ndef f(:"}, r"parts.py, line 2: "),
        ("Gate = 1\nimport absent", r"gate.py, line 2: the module absent cannot be found. Install"),
        ("from . import parts\nGate = 1", r"gate.py, line 1: the module \. cannot be found"),
        ("import importlib\ndef Gate(name): importlib.import_module(name)", r"line 2: .* string literal"),
        ("import importlib\nGate = importlib.import_module", r"line 2: .* string literal"),
        ("from runpy import run_path\nGate = run_path('a.py')", r"line 2: the module that runpy.run_path"),
        ("import sys\nA = 'a'\nif sys.argv: A = 'b'\nsys.path.append(A)\nGate = 1", r"line 4: .* entry A "),
        ("import sys\nsys.path.append(input())\nGate = 1", r"line 2: the sys.path entry input\(\)"),
    ],
)
def test_error_names_location_and_correction(analyze_files, files, message):
    with pytest.raises(UserError, match=message):
        analyze_files(files)


def test_tolerated_imports_are_reported(analyze_files):
    source = "try: import absent\nexcept ImportError: pass\ndef Gate(text):\n import missing\n exec(text)"
    assert analyze_files(source).unresolved_imports == (
        "gate.py, line 1: the module absent cannot be found",
        "gate.py, line 4: the module missing cannot be found",
        "gate.py, line 5: the code that exec loads is not hashed",
    )


def test_source_is_read_once_and_never_executed(analyze_files):
    original = analyze_files(
        {"kit/__init__.py": "raise SystemExit", "kit/gate.py": "Gate = 1"}, "kit.gate.Gate"
    )
    (Path(sys.path[0]) / "kit" / "gate.py").write_text("Gate = 2")
    assert analyze_user_code(["kit.gate.Gate"], is_builtin) == original
    clear_source_cache()
    assert analyze_user_code(["kit.gate.Gate"], is_builtin).digest != original.digest


def test_copy_is_importable_and_has_the_same_digest(analyze_files, tmp_path):
    source = (
        "import os, sys\nsys.path.append(os.path.dirname(__file__) + '/lib')\n"
        "from kit import unused\nfrom parts import Gate"
    )
    files = {"gate.py": source, "kit/__init__.py": "", "kit/unused.py": "", "lib/parts.py": "Gate = 7\r\n"}
    original = analyze_files({**files, "never_imported.py": ""})
    assert list(original.files) == ["gate.py", "kit/__init__.py", "kit/unused.py", "parts.py"]
    write_user_code(original, tmp_path / "copy")
    command = [sys.executable, "-S", "-c", "import gate; print(gate.Gate)"]
    assert subprocess.check_output(command, cwd=tmp_path / "copy", text=True).strip() == "7"
    sys.path[0] = str(tmp_path / "copy")
    assert analyze_user_code(["gate.Gate"], is_builtin) == original


def test_digest_depends_on_exactly_the_reachable_definitions(analyze_files):
    templates = [
        "def item{index}(): return {value}, [{uses}]",
        "class item{index}:\n def forward(self): return {value}, [{uses}]",
        "item{index} = lambda: ({value}, [{uses}])",
    ]
    definition = st.tuples(st.sampled_from(templates), st.sets(st.integers(0, 5), max_size=2))

    @settings(max_examples=30, derandomize=True, deadline=None, database=None)
    @given(st.lists(definition, min_size=6, max_size=6), st.permutations(range(6)), st.integers(0, 5))
    def check_graph(definitions, order, mutated_index):
        def compute_digest(indices, mutated_index=None):
            # Even definitions are in gate.py and odd ones in parts.py.
            sources = ["import parts\n", "import gate\n"]
            for index in indices:
                template, dependencies = definitions[index]
                uses = ", ".join(
                    ("" if other % 2 == index % 2 else ["gate.", "parts."][other % 2]) + f"item{other}"
                    for other in sorted(dependencies)
                )
                sources[index % 2] += (
                    template.format(index=index, value=index == mutated_index, uses=uses) + "\n"
                )
            return analyze_files({"gate.py": sources[0], "parts.py": sources[1]}, "gate.item0").digest

        reachable = {0}
        for _ in definitions:
            reachable = reachable.union(*(definitions[index][1] for index in reachable))
        baseline = compute_digest(sorted(reachable))
        assert compute_digest(order) == baseline
        assert (compute_digest(order, mutated_index) != baseline) == (mutated_index in reachable)

    check_graph()
