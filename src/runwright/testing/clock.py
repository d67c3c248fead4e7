"""A clock that a test can set, for runwright in this process and in those that it starts."""

import os
import tempfile
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Self

from runwright import clock
from runwright.store.files import write_atomically


class Clock:
    """Replaces runwright's clock inside `with`. It goes on ticking from wherever it is set.

    Code in the sandbox, time limits and other servers keep the real time.
    """

    def __enter__(self) -> Self:
        self._folder = tempfile.TemporaryDirectory()
        self._file = Path(self._folder.name, "offset")
        self.set(datetime.now(UTC))
        os.environ[clock.VARIABLE] = str(self._file)
        return self

    def __exit__(self, *_exception: object) -> None:
        del os.environ[clock.VARIABLE]
        self._folder.cleanup()

    @property
    def env(self) -> dict[str, str]:
        """The variable for a process that doesn't inherit this one's."""
        return {clock.VARIABLE: str(self._file)}

    def now(self) -> datetime:
        return clock.now()

    def set(self, moment: datetime) -> None:
        ahead = (moment - datetime.now(UTC)).total_seconds()
        write_atomically(self._file, clock.OFFSET.pack(ahead))

    def advance(self, **duration: float) -> None:
        """Moves the clock on. It takes the keywords of `timedelta`, as in `advance(days=1)`."""
        self.set(self.now() + timedelta(**duration))
