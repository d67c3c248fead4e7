"""Puts a server's own reason for a failure into words, wherever in its answer that is."""

import json

NO_REASON = "The tool failed, with no reason."


def reason_in(*places: object) -> str:
    """The first of `places` that says anything: text as it is, and other values as JSON."""
    for place in places:
        while isinstance(place, dict) and place.keys() in ({"error"}, {"message"}):
            (place,) = place.values()
        if isinstance(place, str) and place.strip():
            return place
        if place and not isinstance(place, str | bool):
            return json.dumps(place, ensure_ascii=False, default=str)
    return NO_REASON


def rpc_reason(message: object, data: object) -> str:
    """A JSON-RPC error in words. Its `message` is often only "Internal error"."""
    said, details = reason_in(message, data), reason_in(data, message)
    return said if details in said else f"{said}: {details}"
