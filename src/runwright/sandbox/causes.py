"""Finds the cause of a failure as one line, for lists and notices with no room for a traceback."""

import re

from runwright.sandbox.output import clip

# The bars and rules that Python draws around the members of an exception group.
GROUP_MARGIN = re.compile(r"^ +(?:\| ?|\+[-+]+(?: \d+ -+)?$)", re.MULTILINE)
PYTHON_FRAME = re.compile(r'^  File ".*\n(?:  .*\n)*', re.MULTILINE)
# Node prints the place, its source, carets if it has them, the message, the stack and its version.
NODE_PLACE = re.compile(r"^\S.*:\d+\n.*\n[ \t^]*\n", re.MULTILINE)
NODE_STACK = re.compile(r"^    at |^\(Use `node ", re.MULTILINE)
NODE_VERSION = re.compile(r"^Node\.js v[\d.]+$", re.MULTILINE)


def cause_of(error: str, limit: int) -> str:
    """Returns the last exception with its message, or the last line if there is no traceback."""
    text, *after_node = NODE_VERSION.split(error)
    if after_node:
        message = NODE_STACK.split(NODE_PLACE.split(text)[-1])[0] + after_node[-1]
    else:
        *frames, raised = PYTHON_FRAME.split(GROUP_MARGIN.sub("", text))
        message = raised if frames else ""
    line = " ".join((message.strip() or error.strip().rpartition("\n")[2]).split())
    # Cut the middle: if that exception was only logged, the real cause comes at the end.
    return clip(line, limit).replace("\n", " ")
