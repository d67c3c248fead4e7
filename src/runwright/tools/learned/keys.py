"""Tells an object's field names from keys that are data, such as ids, dates and people's names.

Nothing in its form tells `alice` from `title`, so a key is taken for data unless something speaks
for it: that it is made of words that are usual in field names, or that its object is a record.
A record's only unknown word must also be in a second record.
"""

import re
from collections import Counter
from collections.abc import Collection
from functools import lru_cache

from runwright.json_values import JsonObject

RECORD_KEYS = frozenset(
    "id uuid name title type kind status state ok success url path message text description".split()  # noqa: SIM905
)
"""An object with one of these, and a plain value under it, is a record."""
USUAL_WORDS = RECORD_KEYS.union(
    """
    access account action active actor address after age alias all allowed amount answer api app
    archived args argument array asset assignee at attachment attendee attribute author available
    avatar average balance base base64 batch bcc before billing block body branch browser bucket
    budget by byte cache calendar can capacity category cc change channel check child children city
    class client closed code color colour column comment commit committer company complete completed
    condition config contact content context cost count country created creator currency current
    cursor customer data database date day deadline default deleted department depth destination
    detail device diff directory disabled discount display distance document domain done download
    draft due duration edge edited element email employee enabled encoding end entities entity entry
    error etag event exists expires external failed field file filename filter first flag folder
    format found from full group has hash head header height history hit host hour href html
    humidity icon image in index info input invoice ip ipv4 ipv6 is issue item job key label
    language last lat latest latitude length level limit line line1 line2 link list lng locale
    location locked log login lon longitude match max md5 member merged meta metadata method metric
    milestone mime min minute mode model modified month more ms new next node note notification num
    number object observation of offset old on open option order organization origin output owner
    package page pagination paid parameter parent payload payment pending people per percent period
    permission person phone plan position postal prev previous price primary priority private
    product profile progress project property provider public published qty quantity query question
    range rank rate rating reaction read reason recipient record ref reference region relation
    release remaining reply repo repository request required resource reset response result revision
    role row schema scope score second section self sender sent session setting severity sha sha1
    sha256 shipping size sku slug snippet sort source start started stat step stock street subject
    subtotal sum summary symbol table tag target task tax team temperature template thread ticket
    time timestamp timezone to token tool topic total transaction ts unit unread updated uri usage
    used user username value verified version visibility volume warning web week weight width year
    zip zone
    """.split()  # noqa: SIM905
)
LONGEST_NAME = 40
WORD = re.compile(r"[A-Z]?[a-z]+\d*|[A-Z]+\d*(?![a-z])|\d+")
NAME = re.compile(r"[$@_]{0,2}[A-Za-z][A-Za-z0-9_]*")
# This is a word, or a short form such as `ssh`.
WORDLIKE = re.compile(r"(?=.*[aeiouy])[a-z]{2,16}|[a-z]{3,4}")

# How much speaks for a key's being a field name.
DATA, PLAUSIBLE, LIKELY, USUAL = range(4)


def words_of(text: str) -> list[str]:
    return [word.lower() for word in WORD.findall(text)]


def field_names(
    value: JsonObject, own_words: frozenset[str], sent: Collection[str], sibling: JsonObject
) -> list[str]:
    """Returns the keys that are field names.

    `own_words` are those of the tool's name and parameters, and `sent` the call's text arguments.
    `sibling` is the object in the same place of another item, and is empty if there is none.
    """
    grades = {key: _grade(key[: LONGEST_NAME + 1], own_words) for key in value}
    usual = [key for key in value if grades[key] == USUAL]
    if len(usual) == len(value):
        return usual
    is_anchored = any(k.lower() in RECORD_KEYS and _kind(value[k]) == "plain" for k in usual)
    types = {type(each) for each in value.values() if each is not None}
    is_mixed = len({float if each is int else each for each in types}) > 1
    likely = sum(grade >= LIKELY for grade in grades.values())
    has_data = DATA in grades.values()
    if not (is_anchored or (is_mixed and not has_data)):
        return usual if is_mixed or 2 * len(usual) >= len(value) else []
    least = PLAUSIBLE if not has_data and (is_anchored or 2 * likely > len(value)) else LIKELY
    doubtful = [key for key in value if least <= grades[key] < USUAL]
    # Several unknown keys with values of one kind may be the entries of a table.
    kinds = Counter(_kind(value[key]) for key in doubtful)
    plain = Counter(type(value[key]) for key in doubtful if grades[key] == PLAUSIBLE)
    kept = set(usual)
    for key in doubtful:
        inner, kind = value[key], _kind(value[key])
        alike = plain[type(inner)] if grades[key] == PLAUSIBLE else 0
        is_entry = (isinstance(kind, tuple) and kinds[kind] > 1) or (
            alike > 1 and 2 * alike >= len(value)
        )
        is_echo = key.lower() in sent or (isinstance(inner, dict) and key in inner.values())
        is_lone = grades[key] == PLAUSIBLE and plain.total() == 1 and key not in sibling
        if not (is_entry or is_echo or is_lone):
            kept.add(key)
    return [key for key in value if key in kept]


@lru_cache(8192)
def _grade(key: str, own_words: frozenset[str]) -> int:
    if len(key) > LONGEST_NAME or not NAME.fullmatch(key):
        return DATA
    words = words_of(key)
    known = [
        any(form in USUAL_WORDS or form in own_words for form in _singulars(word)) for word in words
    ]
    if all(known):
        return USUAL
    if not all(known[at] or WORDLIKE.fullmatch(word) for at, word in enumerate(words)):
        return DATA
    if any(known):
        return LIKELY
    return DATA if key[0].isupper() or key[0] == "@" else PLAUSIBLE


def _singulars(word: str) -> tuple[str, ...]:
    return word, word.removesuffix("s"), word.removesuffix("es"), word.removesuffix("ies") + "y"


def _kind(value: object) -> object:
    """Returns an object's first keys, or says whether another value is a list or plain."""
    if isinstance(value, dict):
        return tuple(key for key, _ in zip(value, range(3), strict=False))
    return "list" if isinstance(value, list) else "plain"
