import ast
from graphlib import TopologicalSorter
from pathlib import Path

from hf_mtl import modeling


def test_no_module_imports_itself_in_a_circle_even_lazily():
    graph = {
        path.stem: {
            node.module or alias.name
            for node in ast.walk(ast.parse(path.read_text()))
            if isinstance(node, ast.ImportFrom) and node.level == 1
            for alias in node.names
        }
        for path in Path(modeling.__file__).parent.glob("*.py")
    }
    order = list(TopologicalSorter(graph).static_order())
    assert order.index("network") < order.index("storage") < order.index("model")
