"""Renders printed text as a terminal would: without colours, and with a bar's last state."""

import re

STYLE = re.compile(r"\x1b\[[0-9;:?]{0,40}[C-JL-Za-z]|\x1b\][^\x07\x1b\n]{0,2000}(?:\x07|\x1b\\)")
MOVE = re.compile(r"(\r(?!\n)|\x08+|\x1b\[[0-9]{0,4}[ABK])")
LINE_START = re.compile(r"\x1b\[[01]?G")
# This matches a state of a progress bar that two later states overwrite. Dropping it is much
# quicker than drawing it.
COVERED = re.compile(r"\r[^\r\n\x1b]*+(?=\r[^\r\n\x1b]++\r[^\r\n\x1b])")
MOST_MOVES = 50_000
WIDEST_LINE = 2000
"""A longer line would have wrapped in a terminal, so it is not overwritten."""


def as_on_a_terminal(text: str) -> str:
    """Apply the control codes in a text. Text with none is unchanged, also if it has CRLF."""
    if "\x1b" in text:
        text = STYLE.sub("", LINE_START.sub("\r", text))
    elif "\r" not in text and "\b" not in text:
        return text
    first, *rest = MOVE.split(COVERED.sub("", text), MOST_MOVES)
    screen = _Screen()
    screen.write(first)
    for move, printed in zip(rest[::2], rest[1::2], strict=True):
        screen.move(move)
        screen.write(printed)
    return "\n".join(screen.lines)


class _Screen:
    def __init__(self) -> None:
        self.lines = [""]
        self._row = self._column = 0

    def write(self, text: str) -> None:
        first, *others = text.split("\n")
        self._put(first)
        for done, line in enumerate(others):
            if self._row == len(self.lines) - 1:
                self.lines += others[done:]
                self._row, self._column = len(self.lines) - 1, len(others[-1])
                return
            self._row, self._column = self._row + 1, 0
            self._put(line)

    def move(self, code: str) -> None:
        line, number = self.lines[self._row], code[2:-1]
        if len(line) > WIDEST_LINE:
            self._row = len(self.lines) - 1
            self.write("\n")
        elif code == "\r":
            self._column = 0
        elif code[0] == "\b":
            self._column = max(0, self._column - len(code))
        elif code[-1] == "K":
            self.lines[self._row] = line[: self._column] if number in ("", "0") else ""
        else:
            rows = int(number or 1) * (-1 if code[-1] == "A" else 1)
            self._row = min(max(0, self._row + rows), len(self.lines) - 1)

    def _put(self, text: str) -> None:
        line, start = self.lines[self._row], min(self._column, len(self.lines[self._row]))
        if line:
            text = text.removesuffix("\r")
        if len(line) <= WIDEST_LINE:
            self.lines[self._row] = line[:start] + text + line[start + len(text) :]
            self._column = start + len(text)
        elif text:
            self._row, self._column = len(self.lines), len(text)
            self.lines.append(text)
