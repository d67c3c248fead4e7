"""import-linter checks folders. It can't see a circle through a package's own `__init__.py`."""

import graphlib
import re
from collections import Counter
from pathlib import Path

import grimp

import runwright


def test_no_file_imports_itself_by_way_of_others():
    graph = grimp.build_graph("runwright", "mcp_agent", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert "runwright.settings" in imports["runwright.app"]
    # Its exports are lazy, and load nothing until they are used.
    imports["runwright"] = set()
    graphlib.TopologicalSorter(imports).prepare()  # Raises CycleError, which names the files.


def test_no_two_public_classes_share_a_name():
    files = Path(runwright.__file__).parent.rglob("*.py")
    # Guest code is another program, and users see the names of its classes.
    texts = [file.read_text() for file in files if "guest" not in file.parts[-4:]]
    names = Counter(re.findall(r"^class ([A-Z]\w*)", "\n".join(texts), re.MULTILINE))
    assert "App" in names
    assert [name for name, count in names.items() if count > 1] == []
