"""Gmail."""

import re

from runwright.errors import InvalidInput
from runwright.tools.composio.wrapper import wraps
from runwright.tools.source import JsonObject

LIST_ITEM = re.compile(r'(?:"[^"]*"|[^,;\n])+')


@wraps("GMAIL_SEND_EMAIL")
def gmail_send_email(
    to: str | list[str],
    subject: str,
    body: str,
    cc: str | list[str] = "",
    bcc: str | list[str] = "",
    thread_id: str = "",
    is_html: bool = False,
) -> JsonObject:
    """Send an email message from the user's Gmail account, or reply in a thread.

    Addresses are a list, or text with commas between them. Of `to`, all but the first join `cc`.
    """
    if not (recipients := _items(to)):
        raise InvalidInput("An email needs at least one address in `to`.")
    return {
        "recipient_email": recipients[0],
        "subject": subject,
        "body": body,
        "cc": recipients[1:] + _items(cc) or None,
        "bcc": _items(bcc) or None,
        "is_html": is_html,
        "thread_id": thread_id or None,
    }


@wraps("GMAIL_FETCH_EMAILS", read_only=True)
def gmail_search(
    query: str,
    max_results: int = 20,
    *,
    label_ids: str | list[str] | None = None,
    page_token: str | None = None,
    include_payload: bool | None = None,
    include_spam_trash: bool | None = None,
    ids_only: bool | None = None,
    verbose: bool | None = None,
) -> JsonObject:
    """Find and read email messages in the user's Gmail inbox, with a query such as `is:unread`.

    `data` has `messages` (messageId, threadId, sender, subject, messageText) and `nextPageToken`.
    """
    return {
        "query": query,
        "max_results": max_results,
        "user_id": "me",
        "label_ids": _items(label_ids or []) or None,
        "page_token": page_token or None,
        "include_payload": include_payload,
        "include_spam_trash": include_spam_trash,
        "ids_only": ids_only,
        "verbose": verbose,
    }


def _items(given: str | list[str]) -> list[str]:
    """A comma within quotes, as in `"Doe, Jo" <jo@example.com>`, parts nothing."""
    items = LIST_ITEM.findall(given) if isinstance(given, str) else given
    return [item.strip() for item in items if item.strip()]
