"""import-linter checks folders. It can't see a circle through a package's own `__init__.py`."""

import graphlib

import grimp


def test_no_file_imports_itself_by_way_of_others():
    graph = grimp.build_graph("runwright", "mcp_agent", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert "runwright.settings" in imports["runwright.app"]
    # Its exports are lazy, and load nothing until they are used.
    imports["runwright"] = set()
    graphlib.TopologicalSorter(imports).prepare()  # Raises CycleError, which names the files.
