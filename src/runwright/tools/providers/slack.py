"""Slack."""

import json
from typing import Literal

from runwright.errors import InvalidInput
from runwright.json_values import JsonObject
from runwright.tools.composio.wrapper import wraps

POST = {"channel": "#general", "text": "T"}


@wraps("SLACK_SEND_MESSAGE", examples=[POST, POST | {"blocks": [{"type": "divider"}]}])
def slack_post_message(
    channel: str,
    text: str = "",
    *,
    markdown_text: str | None = None,
    blocks: str | list[JsonObject] | None = None,
    attachments: str | list[JsonObject] | None = None,
    thread_ts: str | None = None,
    reply_broadcast: bool | None = None,
    username: str | None = None,
    icon_emoji: str | None = None,
    icon_url: str | None = None,
    unfurl_links: bool | None = None,
    unfurl_media: bool | None = None,
    link_names: bool | None = None,
    mrkdwn: bool | None = None,
    parse: str | None = None,
    as_user: bool | None = None,
) -> JsonObject:
    """Post (send) a chat message to a Slack channel or person, or reply in a thread.

    `channel` is a name such as `#general`, or an id. `text` is Markdown; with `blocks`, it is
    shown only in notifications.
    """
    if not (text or markdown_text or blocks or attachments):
        raise InvalidInput("A message needs text, markdown_text, blocks or attachments.")
    # Composio refuses Slack's own `text`, and Slack refuses `markdown_text` beside blocks.
    return {
        "channel": channel,
        "markdown_text": None if blocks else markdown_text or text or None,
        "fallback_text": text or markdown_text or None if blocks else None,
        "blocks": _json_text(blocks),
        "attachments": _json_text(attachments),
        "thread_ts": thread_ts or None,
        "reply_broadcast": reply_broadcast,
        "username": username or None,
        "icon_emoji": icon_emoji or None,
        "icon_url": icon_url or None,
        "unfurl_links": unfurl_links,
        "unfurl_media": unfurl_media,
        "link_names": link_names,
        "mrkdwn": mrkdwn,
        "parse": parse or None,
        "as_user": as_user,
    }


@wraps("SLACK_SEARCH_MESSAGES", read_only=True, examples=[{"query": "q", "sort": "score"}])
def slack_search_messages(
    query: str,
    *,
    count: int = 20,
    page: int | None = None,
    sort: Literal["score", "timestamp"] | None = None,
    sort_dir: Literal["asc", "desc"] | None = None,
    highlight: bool | None = None,
    auto_paginate: bool | None = None,
) -> JsonObject:
    """Find and read chat messages in the user's Slack, with a query such as `in:#general budget`.

    `data["messages"]["matches"]` has them.
    """
    return {
        "query": query,
        "count": count,
        "page": page,
        "sort": sort,
        "sort_dir": sort_dir,
        "highlight": highlight,
        "auto_paginate": auto_paginate,
    }


def _json_text(value: str | list[JsonObject] | None) -> str | None:
    if not value:
        return None
    return value if isinstance(value, str) else json.dumps(value)
