"""What stands for a file never comes back to write old state over it. Values do come back."""

import dbm.dumb
import json
import shelve
import tarfile
import uuid
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runwright.sandbox.broker import Broker
from tests.sandbox.conftest import slow_in_other_jails

pytestmark = pytest.mark.anyio

ME = Broker("me")
CRASH = "import os; os._exit(9)"
CLASSES = """
import argparse, contextlib, dataclasses, dbm.dumb, functools, io, json, logging, mailbox, os
import pathlib, shelve, tarfile, tempfile, xml.dom.minidom, zipfile
def store(path, data): pathlib.Path(path).write_text(json.dumps(data))
class Saves:
    def __init__(self, where):
        self.where = where
        self.data = json.load(open(where)) if os.path.exists(where) else {}
    def put(self, key): self.data[key] = 1; store(self.where, self.data)
class Closes(Saves):
    def close(self): self.put("closed")
class Finalizes:
    def __del__(self): self.done = True
class Fixed:
    def __exit__(self, *_): store("fixed", self)
class Log:
    FILE = "log.json"
    def save(self): store(self.FILE, vars(self))
class Slotted:
    __slots__ = ("path",)
    def __init__(self): self.path = pathlib.Path("slotted")
    def close(self): self.backend.finish()
class OwnPickle(Closes):
    def __getstate__(self): return {"where": self.where, "data": self.data}
@dataclasses.dataclass
class Account:
    mail: str = "a@example.com"
    def close(self): self.mail = None
@dataclasses.dataclass
class Config:
    path: str = "changed.json"
    def is_valid(self): return bool(self.path)
def capture(value): return lambda: value
"""
LIBRARIES = """
import h5py, numpy, openpyxl, pandas, pydantic
from matplotlib.backends.backend_pdf import PdfPages
from PIL import Image
class Model(pydantic.BaseModel):
    path: str = "changed.json"
    def is_valid(self): return bool(self.path)
"""
HANDLES = {
    "dumb": "dbm.dumb.open('dumb')",
    "shelf": "shelve.Shelf(dbm.dumb.open('shelf'), writeback=True)",
    "maildir": "mailbox.Maildir('maildir')",
    "mbox": "mailbox.mbox('mbox')",
    "handler": "logging.FileHandler('a.log', delay=True)",
    "zipped": "zipfile.ZipFile('a.zip', 'w')",
    "tarred": "tarfile.open('a.tar', 'w')",
    "folder": "tempfile.TemporaryDirectory()",
    "mapped": "numpy.memmap('mapped', mode='w+', shape=2)",
    "view": "numpy.asarray(mapped)[1:]",
    "excel": "pandas.ExcelWriter('a.xlsx')",
    "pages": "PdfPages('a.pdf')",
    "hdf": "h5py.File('a.h5', 'w')",
    "closes": "Closes('closes')",
    "finalizes": "Finalizes()",
    "fixed": "Fixed()",
    "slotted": "Slotted()",
    "own_pickle": "OwnPickle('own')",
    "nested": "{'a': [(dumb,)]}",
    "closure": "capture(dumb)",
    "method": "dumb.sync",
    "partial": "functools.partial(len, shelf)",
    "changed": "Saves('changed.json')",
    "log": "Log()",
    "alias": "changed",
    "holder": "[changed]",
}
VALUES = {
    "unchanged": "Saves('unchanged.json')",
    "rows": "changed.data",
    "account": "Account()",
    "config": "Config()",
    "model": "Model()",
    "options": "argparse.Namespace(path='changed.json')",
    "path": "pathlib.Path('changed.json')",
    "text": "io.StringIO('a')",
    "copied": "mapped + 1",
    "frame": "pandas.DataFrame({'path': ['changed.json']})",
    "workbook": "openpyxl.Workbook()",
    "image": "Image.new('L', (1, 1))",
    "document": "xml.dom.minidom.parseString('<a/>')",
}


async def test_handles_are_lost_and_values_come_back(cell):
    source = "".join(f"{name} = {value}\n" for name, value in (HANDLES | VALUES).items())
    assert (await cell(CLASSES + LIBRARIES + source, timeout=120)).stderr == ""
    writes = "dumb['new'] = '1'; dumb.close(); changed.put('new'); log.save()"
    crashed = await cell(f"{writes}; {CRASH}")
    assert crashed.lost == list(HANDLES)
    assert (await cell("Saves('changed.json').data")).value == "{'new': 1}"
    assert (await cell("list(dbm.dumb.open('dumb', 'r'))")).value == "[b'new']"


async def test_a_snapshot_writes_to_none_of_the_notebooks_files(cell):
    source = """
import contextvars, threading
class Flushes(Saves):
    def __getstate__(self): self.put("pickled"); return vars(self)
class UsesTemp:
    def __reduce__(self):
        with tempfile.TemporaryDirectory() as folder:
            store(folder + "/a", 7)
            return int, (open(folder + "/a").read(),)
flushes, seven = Flushes("flushes"), UsesTemp()
def work():
    contextvars.ContextVar("file").set(file := open("buffered", "w")); file.write("old"); del file
    ready.set(); threading.Event().wait()
ready = threading.Event()
threading.Thread(target=work).start(); ready.wait(); del ready
"""
    await cell(CLASSES + source)
    assert (await cell(f"flushes.put('new'); {CRASH}")).lost == ["flushes"]
    assert (await cell("seven")).value == "7"
    assert json.loads((cell.workspace.work / "flushes").read_text()) == {"new": 1}
    assert (cell.workspace.work / "buffered").read_text() == ""


async def test_an_orderly_end_closes_files_as_a_script_does(make_sandbox):
    source = """
import atexit, concurrent.futures
pool = concurrent.futures.ProcessPoolExecutor(1); pool.submit(int).result()
shelf = shelve.Shelf(dbm.dumb.open("shelf"), writeback=True); shelf["a"] = []; shelf["a"].append(1)
held = {"zip": zipfile.ZipFile("a.zip", "w")}; held["zip"].writestr("a", "1")
write = capture(open("captured", "w")); write().write("1")
tar = tarfile.open("a.tar.gz", "w:gz"); tar.addfile(tarfile.TarInfo("a"))
atexit.register(tar.close)
saves = Saves("saves.json"); saves.put("a")
shelf
"""
    first = make_sandbox()
    assert (await first.run_python("n", CLASSES + source, broker=ME)).stderr == ""
    await first.aclose()
    work = first.workspace("n").work
    with shelve.Shelf(dbm.dumb.open(work / "shelf", "r")) as shelf:
        assert shelf["a"] == [1]
    with zipfile.ZipFile(work / "a.zip") as zipped, tarfile.open(work / "a.tar.gz") as tarred:
        assert zipped.namelist() == tarred.getnames() == ["a"]
    assert (work / "captured").read_text() == "1"

    second = make_sandbox()
    back = await second.run_python("n", "saves.data", broker=ME)
    assert (back.value, back.lost) == ("{'a': 1}", ["pool", "shelf", "held", "write", "tar"])
    await second.aclose()

    (work / "saves.json").write_text('{"edited": 1}')
    assert (await make_sandbox().run_python("n", "1", broker=ME)).lost == ["saves"]


async def test_handles_that_an_earlier_release_stored_are_not_used(make_sandbox):
    """Up to 0.2.0 the pickler let them through, and the index named no files."""
    source = """
from runwright_guest.kernel import handles
vars(handles).update(is_handle=lambda _: False); del handles
db = dbm.dumb.open("db"); db["old"] = "1"
rows = [1]; both = [rows, db]
class Breaks:
    def __reduce__(self): return int, ("x",)
other = dbm.dumb.open("other"); other["old"] = "1"; half = [other, Breaks()]
"""
    first = make_sandbox()
    assert (await first.run_python("n", CLASSES + source, broker=ME)).stderr == ""
    await first.aclose()
    workspace = first.workspace("n")
    index = json.loads((workspace.variables / "index").read_text())
    assert {"db", "other"} <= {name for group in index["groups"].values() for name in group}
    del index["files"], index["taken_ns"]
    (workspace.variables / "index").write_text(json.dumps(index))
    for name in ("db", "other"):
        with dbm.dumb.open(workspace.work / name) as database:
            database["new"] = "1"

    second = make_sandbox()
    result = await second.run_python("n", "import gc; gc.collect(); rows", broker=ME)
    assert (result.value, result.lost) == ("[1]", ["db", "both", "other", "half"])
    await second.aclose()
    for name in ("db", "other"):
        with dbm.dumb.open(workspace.work / name, "r") as database:
            assert sorted(database) == [b"new", b"old"]


async def test_a_copy_keeps_its_files_mode(cell):
    source = """
import os, shutil
os.mkdir("from")
for name, mode in (("key", 0o600), ("program", 0o755)):
    os.write(os.open(f"from/{name}", os.O_WRONLY | os.O_CREAT, mode), b"1")
shutil.copy("from/key", "key"); shutil.copytree("from", "to")
print(*(f"{os.stat(p).st_mode:o} {open(p).read()}" for p in ("key", "to/key", "to/program")))
print(*sorted(os.listdir("to")))"""
    assert (await cell(source)).stdout == "100600 1 100600 1 100755 1\nkey program\n"


# How to open each kind of store, and how to write a key through to its file.
STORES = {
    "dumb": ("dbm.dumb.open('dumb')", "{0}[{1!r}] = '1'; {0}.sync()", "dbm.dumb.open('dumb', 'r')"),
    "saves": ("Saves('saves.json')", "{0}.put({1!r})", "Saves('saves.json').data"),
}


@slow_in_other_jails
@settings(max_examples=5)
@given(steps=st.lists(st.tuples(st.sampled_from([*STORES]), st.booleans()), min_size=3, max_size=6))
async def test_no_sequence_of_writes_and_crashes_loses_a_key(sandbox, steps):
    notebook = uuid.uuid4().hex

    async def run(source):
        return await sandbox.run_python(notebook, source, broker=ME, timeout=60)

    await run(CLASSES)
    closed = set(STORES)
    for key, (name, crashes) in enumerate(steps):
        opening, writing, _ = STORES[name]
        if name in closed:
            await run(f"{name} = {opening}")
            closed.remove(name)
        result = await run(writing.format(name, str(key)) + (f"; {CRASH}" if crashes else ""))
        closed.update(result.lost)
    for name in {name for name, _ in steps}:
        found = await run(f"sorted(map(int, {STORES[name][2]}))")
        assert found.value == str([key for key, step in enumerate(steps) if step[0] == name])
    await sandbox.delete(notebook)
