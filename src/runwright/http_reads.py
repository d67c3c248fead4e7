"""Decides whether a request only reads. Whatever a host might take as a write counts as one."""

import json
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import parse_qsl

# Many frameworks take these in the place of the method.
OVERRIDE_HEADERS = frozenset(("x-http-method-override", "x-http-method", "x-method-override"))
OVERRIDE_PARAMETERS = OVERRIDE_HEADERS | {"_method", "$httpmethod"}
# A host may route a path with other characters, or with `..`, elsewhere than its end suggests.
PLAIN_PATH = r"(/(?!\.\./)([\w.~@+-]|%20)+)*"
GIT_PATH = re.compile(rf"{PLAIN_PATH}/git-upload-pack")
GIT_TYPE = "application/x-git-upload-pack-request"
GRAPHQL_PATH = re.compile(rf"{PLAIN_PATH}/(graphql|gql)(\.json|\.php)?/?", re.IGNORECASE)
GRAPHQL_HOST = re.compile(r"(graphql|gql)\..+\..+")
GRAPHQL_FIELDS = frozenset(("query", "variables", "operationName", "extensions"))
# These name a document that only the host knows.
PERSISTED = frozenset(("extensions", "id", "documentid", "doc_id", "queryid", "query_id"))
# Some parsers end a comment at these, and so would find more in a document than we do.
ODD_LINE_END = re.compile("[\v\f\x85\u2028\u2029]")
# Longer documents count as writes, since parsing blocks the server's other work.
MOST_DOCUMENT_CHARACTERS = 50_000


def is_read(
    method: str, host: str, target: str, headers: Mapping[str, str], body: bytes | None
) -> bool:
    """Returns whether a request only reads.

    Header names must be in lower case. `body` is None if it is too large to inspect.
    """
    path, _, query = target.partition("?")
    parameters = [(name.lower(), value) for name, value in parse_qsl(query)]
    names = {name for name, _ in parameters}
    if OVERRIDE_HEADERS.intersection(headers) or OVERRIDE_PARAMETERS & names:
        return False
    if method not in ("GET", "HEAD", "POST"):
        return False
    documents = [value for name, value in parameters if name == "query"]
    # Any other endpoint may ignore a body that looks like a query, and act all the same.
    if not (GRAPHQL_PATH.fullmatch(path) or GRAPHQL_HOST.fullmatch(host)):
        if method == "POST":
            return bool(GIT_PATH.fullmatch(target)) and headers.get("content-type") == GIT_TYPE
        return not any("mutation" in each and _has_mutation(each) for each in documents)
    if PERSISTED & names or ";" in query:
        return False
    try:
        if method == "POST" or body != b"":
            documents += _documents_in(headers, body)
    except (ValueError, RecursionError):
        return False
    is_short = sum(map(len, documents)) <= MOST_DOCUMENT_CHARACTERS
    return is_short and all(map(_is_query, documents))


def _documents_in(headers: Mapping[str, str], body: bytes | None) -> list[str]:
    """Returns the GraphQL documents of a body. Raises ValueError if it may hold anything else."""
    if body is None or "content-encoding" in headers:
        raise ValueError
    text = body.decode()
    kind = re.sub(r';\s*charset="?utf-8"?$', "", headers.get("content-type", "").lower())
    if kind == "application/graphql":
        return [text]
    # `curl -d` labels JSON as a form. With no "=", a host that believes the label finds no field.
    is_unlabelled = kind in ("", "text/plain", "application/x-www-form-urlencoded")
    if kind != "application/json" and not (is_unlabelled and "=" not in text):
        raise ValueError
    parsed = json.loads(text, object_pairs_hook=_without_duplicates)
    batch = parsed if isinstance(parsed, list) and parsed else [parsed]
    if not all(map(_is_operation, batch)):
        raise ValueError
    return [each["query"] for each in batch]


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Builds a JSON object, and refuses a repeated key: hosts differ on which value counts."""
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError
    return fields


def _is_operation(fields: object) -> bool:
    if not (isinstance(fields, dict) and fields.keys() <= GRAPHQL_FIELDS):
        return False
    # Apollo's clients name themselves there. Any other extension may name a persisted document.
    extensions = fields.get("extensions") or {}
    is_plain = isinstance(extensions, dict) and extensions.keys() <= {"clientLibrary"}
    return is_plain and isinstance(fields.get("query"), str)


def _is_query(document: str) -> bool:
    kinds = set() if ODD_LINE_END.search(document) else _definitions(document)
    return bool(kinds) and kinds <= {"query", "subscription", "fragment_definition"}


def _has_mutation(document: str) -> bool:
    return len(document) > MOST_DOCUMENT_CHARACTERS or "mutation" in _definitions(document)


def _definitions(document: str) -> set[str]:
    """Returns the kinds of a document's definitions, or none if it doesn't parse."""
    from graphql import GraphQLError, OperationDefinitionNode, parse

    try:
        definitions = parse(document, no_location=True).definitions
    except (GraphQLError, RecursionError):
        return set()
    return {
        each.operation.value if isinstance(each, OperationDefinitionNode) else each.kind
        for each in definitions
    }
