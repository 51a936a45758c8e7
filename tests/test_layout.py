"""Rules for the source's layout that the import contracts in pyproject.toml cannot express."""

import ast
import graphlib
from collections import defaultdict

import grimp

from testkit.support import ROOT


def test_there_are_no_import_circles():
    """grimp also sees imports inside functions and under TYPE_CHECKING."""
    graph = grimp.build_graph("evalplane", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    del imports["evalplane"]  # It holds the version, and imports the public names only on first use.
    assert set(graphlib.TopologicalSorter(imports).static_order()) == graph.modules


def test_benchmarks_and_testkit_do_not_import_tests():
    graph = grimp.build_graph("benchmarks", "testkit", include_external_packages=True, cache_dir=None)
    assert "evalplane" in graph.modules and "tests" not in graph.modules


def test_no_two_public_classes_share_a_name():
    files = defaultdict(list)
    for path in (ROOT / "evalplane").rglob("*.py"):
        for node in ast.parse(path.read_bytes()).body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                files[node.name].append(str(path.relative_to(ROOT)))
    assert {name: paths for name, paths in files.items() if len(paths) > 1} == {}


def test_each_package_has_a_folder_of_tests():
    def packages(name):
        return {path.parent.name for path in (ROOT / name).glob("*/__init__.py")}

    assert packages("evalplane") - packages("tests") == {"migrations"}  # tests/control_plane runs them.
    assert packages("tests") - packages("evalplane") == {"isolated"}
