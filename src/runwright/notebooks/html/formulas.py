"""LaTeX as MathML, which a browser typesets with no script."""

import re

import nh3
from latex2mathml.converter import convert
from markupsafe import Markup

MAX_LENGTH = 5000
TAGS = {
    *("math", "mrow", "mi", "mn", "mo", "mtext", "mspace", "mstyle", "mpadded", "mphantom"),
    *("mfrac", "msqrt", "mroot", "msub", "msup", "msubsup", "munder", "mover", "munderover"),
    *("menclose", "mtable", "mtr", "mtd"),
}
ATTRIBUTES = {
    "math": {"display"},
    "mi": {"mathvariant"},
    "mo": {"stretchy", "fence", "form", "lspace", "rspace", "minsize", "maxsize", "movablelimits"},
    "mspace": {"width"},
    "mstyle": {"displaystyle", "scriptlevel", "mathcolor"},
    "mfrac": {"linethickness"},
    "mover": {"accent"},
    "mtable": {"displaystyle"},
    "mtd": {"columnalign"},
    "menclose": {"notation"},
}
# A few lines of macros can expand without end.
DEFINITION = re.compile(r"\\(newcommand|newenvironment|def)(?![A-Za-z])")
# The converter knows these only under their other name.
ALIGNED = re.compile(r"(\\(?:begin|end))\{(?:aligned|eqnarray\*?)\}")

# The converter doesn't escape what is in `\text`.
_cleaner = nh3.Cleaner(tags=TAGS, attributes=ATTRIBUTES)


def typeset(latex: str, *, is_block: bool) -> Markup:
    """What can't be converted is shown as its source."""
    source = Markup("<code>{}</code>").format(latex)
    if len(latex) > MAX_LENGTH or DEFINITION.search(latex):
        return source
    try:
        mathml = convert(
            ALIGNED.sub(r"\1{align*}", latex), display="block" if is_block else "inline"
        )
    except Exception:  # Its errors have no common base, and some are Python's own.
        return source
    return Markup(_cleaner.clean(mathml))
