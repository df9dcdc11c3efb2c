"""Imports run one way. The graph is read from the source, so lazy imports and those in functions count too."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import hf_mtl

ROOT = Path(hf_mtl.__file__).parent
# Each imports only from those before it.
LAYERS = """
    errors limits redaction options compat kernels config storage data tasks batching checks gradients methods
    sampling noise reporting hub modeling step training trainer recipe analysis cli __main__
""".split()  # noqa: SIM905


def import_graph() -> dict[str, set[str]]:
    """What each module imports, by names within the package. Its own `__init__` only exports and holds the version."""
    paths = {
        ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): path
        for path in ROOT.rglob("*.py")
        if path != ROOT / "__init__.py"
    }
    graph = {}
    for module, path in paths.items():
        imported = set()
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                package = path.relative_to(ROOT.parent).parts[: -node.level]
                source = ".".join(filter(None, (*package, node.module)))
                imported |= {name if (name := f"{source}.{alias.name}") in paths else source for alias in node.names}
        graph[module.removeprefix("hf_mtl.")] = {name.removeprefix("hf_mtl.") for name in imported & paths.keys()}
    return graph


GRAPH = import_graph()


def imports(importer: str, imported: str) -> list[tuple[str, str]]:
    return [
        (module, target)
        for module, targets in GRAPH.items()
        for target in targets
        if f"{module}.".startswith(f"{importer}.") and f"{target}.".startswith(f"{imported}.")
    ]


def test_the_graph_holds_relative_lazy_and_module_imports():
    assert "tasks.base" in GRAPH["tasks.kinds.classification"]
    assert "data.workbooks" in GRAPH["data.reading"]
    assert "storage.checksums" in GRAPH["storage.model_files"]


def test_no_module_is_in_a_cycle():
    TopologicalSorter(GRAPH).prepare()  # raises `CycleError`, which lists the cycle


def test_packages_import_one_way():
    assert {module.partition(".")[0] for module in GRAPH} == set(LAYERS)
    assert not [edge for i, lower in enumerate(LAYERS) for upper in LAYERS[i + 1 :] for edge in imports(lower, upper)]


def test_kinds_know_nothing_of_column_inference():
    assert not imports("tasks.kinds", "tasks.infer")
