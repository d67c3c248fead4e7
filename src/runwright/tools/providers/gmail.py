"""Gmail."""

import re

from runwright.errors import InvalidInput
from runwright.json_values import JsonObject
from runwright.tools.composio.wrapper import wraps

LIST_ITEM = re.compile(r'(?:"[^"]*"|[^,;\n])+')
MAIL = {"to": "a@example.com, b@example.com", "subject": "S", "body": "B", "cc": "c@example.com"}


@wraps("GMAIL_SEND_EMAIL", examples=[MAIL, MAIL | {"thread_id": "1"}])
def gmail_send_email(
    to: str | list[str],
    subject: str,
    body: str,
    cc: str | list[str] = "",
    bcc: str | list[str] = "",
    thread_id: str = "",
    is_html: bool = False,
) -> JsonObject | tuple[str, JsonObject]:
    """Send an email message from the user's Gmail account, or reply in a thread.

    Addresses are a list, or text with commas between them. A reply keeps its thread's subject.
    """
    if not (recipients := _items(to)):
        raise InvalidInput("An email needs at least one address in `to`.")
    mail = {
        "recipient_email": recipients[0],
        "extra_recipients": recipients[1:] or None,
        "cc": _items(cc) or None,
        "bcc": _items(bcc) or None,
        "is_html": is_html,
    }
    if thread_id:
        return "GMAIL_REPLY_TO_THREAD", mail | {"thread_id": thread_id, "message_body": body}
    return mail | {"subject": subject, "body": body}


@wraps("GMAIL_FETCH_EMAILS", read_only=True, examples=[{"query": "q", "label_ids": "INBOX"}])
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
    """Splits a list of addresses or labels, but not inside quotes such as `"Doe, Jo"`."""
    items = LIST_ITEM.findall(given) if isinstance(given, str) else given
    return [item.strip() for item in items if item.strip()]
