"""Splits a stream of bytes into lines, and never holds much more than one line's limit."""

READ_BYTES = 1 << 16
"""How much to read at once. It is small, so that a pipe slows a writer that floods it."""


class LineTooLong(Exception):
    def __init__(self, start: bytearray) -> None:
        self.start = start
        """The line's first bytes."""


class LineBuffer:
    """Does no reading itself, so it serves a thread, a socket's callback and a stream alike."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._unread = bytearray()
        self._searched = 0
        self._is_skipping = False

    def add(self, data: bytes) -> None:
        if self._is_skipping:
            _, line_end, data = data.partition(b"\n")
            self._is_skipping = not line_end
        self._unread += data

    def end_line(self) -> bool:
        """Ends a last line that has no line break. Says whether there was one."""
        if has_rest := bool(self._unread):
            self._unread += b"\n"
        return has_rest

    def take(self) -> bytearray | None:
        """Returns the next line without its line break, or None if that has yet to come.

        For a line past the limit, this raises `LineTooLong` once, and the line is skipped.
        """
        end = self._unread.find(b"\n", self._searched)
        size = len(self._unread) if end < 0 else end
        if end < 0 and size <= self.limit:
            self._searched = size
            return None
        line = self._unread[: size if size <= self.limit else min(size, READ_BYTES)]
        del self._unread[: size + 1]
        self._searched, self._is_skipping = 0, end < 0
        if size > self.limit:
            raise LineTooLong(line)
        return line
