"""Adapts the standard library to Landlock.

Every Python in that jail imports this at its start. The jail shares the host's files, so it refuses
`chmod`, Unix sockets and `/dev/shm`. These patches do without them, and add no safety.
"""

from __future__ import annotations

import _multiprocessing
import _posixshmem
import ctypes
import functools
import mmap
import multiprocessing.context
import multiprocessing.heap
import os
import resource
import shutil
import stat
import sys
from importlib.machinery import PathFinder
from types import SimpleNamespace
from typing import Any

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_RealSemLock = _multiprocessing.SemLock
_real_chmod = os.chmod
SEMAPHORE_BYTES = 64


def _path(name: str) -> str:
    """Returns the file in the jail's temporary folder that stands in for a name in `/dev/shm`."""
    return os.path.join(os.environ.get("TMPDIR", "."), f".shm-{name.strip('/').replace('/', '-')}")


def _shm_open(path: str, flags: int, mode: int = 0o777) -> int:
    return os.open(_path(path), flags, mode)


def _unlink(name: str) -> None:
    os.unlink(_path(name))


def _chmod(path: Any, mode: int, **options: Any) -> None:
    """Skips a call that would change nothing, or only lock up a temporary file, as joblib's do."""
    present = os.stat(path, **options).st_mode
    is_same = stat.S_IMODE(mode) == stat.S_IMODE(present) and not stat.S_ISCHR(present)
    temp = os.path.realpath(os.environ.get("TMPDIR", "."))
    is_temporary = not isinstance(path, int) and os.path.realpath(os.fsdecode(path)).startswith(
        temp + os.sep
    )
    if not is_same and (not is_temporary or mode & ~present):
        _real_chmod(path, mode, **options)


def _copy_mode(source: Any, target: Any, *, follow_symlinks: bool = True) -> None:
    """Copies a file's mode by writing the target anew, since only a new file can get a mode."""
    wanted, present = os.stat(source, follow_symlinks=follow_symlinks).st_mode, os.lstat(target)
    if wanted == present.st_mode or not (stat.S_ISREG(wanted) and stat.S_ISREG(present.st_mode)):
        return
    draft = os.path.join(os.path.dirname(os.fsdecode(target)), f".copy-{os.urandom(8).hex()}")
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, stat.S_IMODE(wanted))
    try:
        with open(descriptor, "wb") as new, open(target, "rb") as old:
            shutil.copyfileobj(old, new)
    except BaseException:
        os.unlink(draft)
        raise
    os.replace(draft, target)


class SemLock:
    """Python's semaphore, kept in a mapped file. It wraps the class, which old versions seal."""

    SEM_VALUE_MAX = _RealSemLock.SEM_VALUE_MAX
    _address = None

    def __init__(self, kind: int, value: int, maxvalue: int, name: str, unlink: bool) -> None:
        self._attach(kind, maxvalue, name, os.O_CREAT | os.O_EXCL)
        _libc.sem_init(self._address, 1, value)
        self.name = None if unlink else name
        if unlink:
            _unlink(name)

    @classmethod
    def _rebuild(cls, handle: int, kind: int, maxvalue: int, name: str) -> SemLock:
        lock = cls.__new__(cls)
        lock._attach(kind, maxvalue, name, 0)
        lock.name = name
        return lock

    # Callers keep these as bound methods, which must keep the mapping alive.
    def acquire(self, *args: Any, **options: Any) -> Any:
        return self._real.acquire(*args, **options)

    def release(self, *_: Any) -> None:
        self._real.release()

    __enter__, __exit__ = acquire, release

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_real"), name)

    def __del__(self, unmap: Any = _libc.munmap, size: int = SEMAPHORE_BYTES) -> None:
        if self._address:
            unmap(self._address, size)

    def _attach(self, kind: int, maxvalue: int, name: str, flags: int) -> None:
        descriptor = _shm_open(name, os.O_RDWR | flags, 0o600)
        try:
            os.ftruncate(descriptor, SEMAPHORE_BYTES)
            # Python's own mmap would keep a descriptor open for each semaphore.
            access, offset = mmap.PROT_READ | mmap.PROT_WRITE, ctypes.c_long(0)
            address = _libc.mmap(None, SEMAPHORE_BYTES, access, mmap.MAP_SHARED, descriptor, offset)
        finally:
            os.close(descriptor)
        if address == ctypes.c_void_p(-1).value:
            raise OSError(ctypes.get_errno(), "A semaphore could not be mapped")
        self._address = ctypes.c_void_p(address)
        self._real = _RealSemLock._rebuild(address, kind, maxvalue, None)


class _PsutilFinder:
    """Patches psutil on import, since joblib asks it about workers whose /proc is closed."""

    def find_spec(self, name: str, *_: Any) -> Any:
        if name != "psutil" or not (spec := PathFinder.find_spec(name)) or not spec.loader:
            return None
        load = spec.loader.exec_module

        def exec_module(psutil: Any) -> None:
            load(psutil)
            read = psutil.Process.memory_info

            @functools.wraps(read)
            def memory_info(process: Any) -> Any:
                if process.pid != os.getpid() or os.getpid() == os.getsid(0):
                    return read(process)
                peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
                return SimpleNamespace(rss=peak, vms=peak)

            psutil.Process.memory_info = memory_info
            psutil.Process.children = lambda *_, **__: []

        vars(spec.loader).update(exec_module=exec_module)
        return spec


sys.meta_path.insert(0, _PsutilFinder())
vars(os).update(chmod=functools.partial(_chmod))  # In a class, it mustn't become a method.
vars(shutil).update(copymode=_copy_mode, copystat=_copy_mode)
vars(_multiprocessing).update(SemLock=SemLock, sem_unlink=_unlink)
vars(_posixshmem).update(shm_open=_shm_open, shm_unlink=_unlink)
multiprocessing.heap.Arena._dir_candidates = []  # type: ignore[attr-defined]
# Python 3.14 starts workers through a server on a Unix socket, unless it is told otherwise.
vars(multiprocessing.context._default_context).update(
    _default_context=multiprocessing.get_context("fork")
)
