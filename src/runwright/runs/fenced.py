"""Takes the code out of an answer that is written in Markdown."""

import re

PYTHON = ("python", "python3", "py")
_DEFINITION = re.compile(r"^(async def|def|class) ", re.MULTILINE)
# Models also open a fence at the end of a sentence, and close one right after their last code.
_FENCE_AFTER_TEXT = re.compile(r"(?<=[^\s`]) ?(```python\r?\n|```\s*\Z)")


def take_code(answer: str) -> str:
    """The first block that defines something, else the first block. With no fence: the answer."""
    blocks = code_blocks(answer)
    return next(filter(_DEFINITION.search, blocks), blocks[0])


def code_blocks(answer: str) -> list[str]:
    """The blocks that are marked as Python, else all blocks, else the answer as the only one."""
    if "```" not in answer and "~~~" not in answer:
        return [answer]
    from markdown_it import MarkdownIt

    # A reasoning model's drafts come before this tag.
    final = _FENCE_AFTER_TEXT.sub(r"\n\1", answer.rpartition("</think>")[2])
    tokens = MarkdownIt("zero").enable(["fence", "list", "code"]).disable("inline").parse(final)
    fences = [token for token in tokens if token.type == "fence" and token.content.strip()]
    python = [fence for fence in fences if fence.info.lower().strip().partition(" ")[0] in PYTHON]
    return [fence.content for fence in python or fences] or [answer]
