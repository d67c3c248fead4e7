"""A small disk of the test's own, which can be filled."""

import contextlib
import os
import shutil
import subprocess

import pytest


class Disk:
    def __init__(self, folder):
        self.folder, self.is_full = folder, False

    def fill(self):
        self.is_full = True
        with open(self.folder / "ballast", "ab", buffering=0) as file:
            with contextlib.suppress(OSError):
                os.posix_fallocate(file.fileno(), file.tell(), shutil.disk_usage(self.folder).free)
            with contextlib.suppress(OSError):
                while True:
                    file.write(bytes(4096))

    def free(self):
        (self.folder / "ballast").unlink(missing_ok=True)
        self.is_full = False


@contextlib.contextmanager
def small_disk(folder):
    folder.mkdir()
    mounted = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=96m", "none", folder])
    if mounted.returncode:
        pytest.skip("mounting a small disk needs root on Linux")
    try:
        yield Disk(folder)
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)
