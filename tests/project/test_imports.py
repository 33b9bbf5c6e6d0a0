"""No module imports itself by way of others. `lint-imports` holds the order of the folders."""

import graphlib
import re
from pathlib import Path

import grimp

PACKAGES = "keras_rabbet", "rabbet", "rabbet_kernels"
ROOT = Path(__file__).parents[2]


def test_there_is_no_circle_even_among_type_only_imports():
    graph = grimp.build_graph(*PACKAGES, exclude_type_checking_imports=False, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(graphlib.TopologicalSorter(imports).static_order())  # It raises on a circle.
    assert order.index("rabbet.core.tensors") < order.index("rabbet.runtime.jit")


def test_only_the_lazy_public_names_are_imported_by_a_string():
    hidden = re.compile(r"""(import_module|__import__|modules)[(\[]f?["'](keras_)?rabbet""")
    sources = [
        path
        for root in ("engine", "kernels", "keras_backend")
        for path in (ROOT / root).rglob("*.py")
    ]
    found = [path for path in sources if hidden.search(path.read_text("utf-8"))]
    assert found == [ROOT / "keras_backend/keras_rabbet/__init__.py"]
