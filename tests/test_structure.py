"""The shape of the source. import-linter holds its layers."""

import inspect
from graphlib import TopologicalSorter
from pathlib import Path

import grimp
import pytest

import corral
from corral.core import registry

SOURCE = Path(corral.__file__).parent


def test_no_files_import_each_other_in_a_cycle():
    """Deferred and type-only imports count, and so do those between a package's own file and its modules."""
    graph = grimp.build_graph("corral", exclude_type_checking_imports=False, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) == len(list(SOURCE.rglob("*.py")))


def test_no_package_has_more_than_twelve_modules():
    sizes = {
        init.parent.name: len(list(init.parent.glob("[!_]*.py"))) for init in SOURCE.rglob("__init__.py")
    }
    assert {name: size for name, size in sizes.items() if size > 12} == {}


@pytest.mark.parametrize("name", registry.ALGORITHMS)
def test_an_algorithm_owns_its_loop(name):
    algorithm = registry.algorithm_class(name)
    assert algorithm.__bases__ == (corral.Algorithm,)
    assert all(inspect.isfunction(vars(algorithm).get(method)) for method in ("__init__", "step", "loss"))
