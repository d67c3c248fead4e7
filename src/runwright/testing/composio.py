"""A loopback stand-in for Composio's API, with a small Gmail and Slack behind it.

with ComposioStandIn() as composio:
    composio.connect("ada", "slack")
    with Runwright(user="ada", **composio.settings) as client: ...
"""

import json
import re
import threading
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self
from urllib.parse import parse_qs, urlencode, urlsplit

from runwright.json_values import JsonObject

Query = dict[str, list[str]]

API = "/api/v3.1"
PAGE_SIZE = 50


def _schema(required: str, **names_by_type: str) -> JsonObject:
    fields = {
        name: {"type": type} for type, names in names_by_type.items() for name in names.split()
    }
    return {"type": "object", "properties": fields, "required": required.split()}


ADDRESS_LISTS = "extra_recipients cc bcc"
SCHEMAS = {
    "GMAIL_SEND_EMAIL": _schema(
        "recipient_email",
        string="recipient_email subject body user_id",
        array=ADDRESS_LISTS,
        boolean="is_html",
    ),
    "GMAIL_REPLY_TO_THREAD": _schema(
        "thread_id",
        string="thread_id recipient_email message_body user_id",
        array=ADDRESS_LISTS,
        boolean="is_html",
    ),
    "GMAIL_FETCH_EMAILS": _schema(
        "",
        string="query user_id page_token",
        integer="max_results",
        array="label_ids",
        boolean="include_payload include_spam_trash ids_only verbose",
    ),
    "SLACK_SEND_MESSAGE": _schema(
        "channel",
        string="channel markdown_text fallback_text blocks attachments thread_ts username "
        "icon_emoji icon_url parse",
        boolean="reply_broadcast unfurl_links unfurl_media link_names mrkdwn as_user",
    ),
    "SLACK_SEARCH_MESSAGES": _schema(
        "query",
        string="query sort sort_dir",
        integer="count page",
        boolean="highlight auto_paginate",
    ),
}


class ApiError(Exception):
    """An error that a tool raises to make the stand-in answer with this HTTP status."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class ExecutedCall:
    slug: str
    user: str
    account_id: str
    arguments: JsonObject


class ComposioStandIn:
    """Serves Composio's API inside `with`.

    A `strict` stand-in fails a call whose payload has a field that the tool's schema lacks.
    """

    api_key = "stand-in-composio-key"
    strict = False
    """The default for new stand-ins."""

    def __init__(self, *, strict: bool | None = None) -> None:
        self.strict = self.strict if strict is None else strict
        self.inbox: list[JsonObject] = []
        """What a Gmail search finds: dicts of `subject`, `messageText`, `sender`, `labelIds`."""
        self.sent: list[JsonObject] = []
        self.posts: list[JsonObject] = []
        """The Slack posts, with their words in `text`. `executed` has the raw payloads."""
        self.executed: list[ExecutedCall] = []
        self.after_execute: Callable[[ExecutedCall], object] = lambda _execution: None
        """Runs when a tool has had its effect, and before the caller hears of it."""
        self.accounts: dict[str, JsonObject] = {}
        self.revoked: list[str] = []
        """The deleted accounts whose grant at the provider was revoked too."""
        self._tools: dict[str, tuple[JsonObject, Callable[[JsonObject], JsonObject]]] = {}
        self.add_tool("GMAIL_SEND_EMAIL", self._send_email)
        self.add_tool("GMAIL_REPLY_TO_THREAD", self._send_email)
        self.add_tool("GMAIL_FETCH_EMAILS", self._fetch_emails, read_only=True)
        self.add_tool("SLACK_SEND_MESSAGE", self._post)
        self.add_tool("SLACK_SEARCH_MESSAGES", self._search_posts, read_only=True)
        self._server = ThreadingHTTPServer(
            ("127.0.0.1", 0), lambda *given: _ComposioHandler(self, *given)
        )
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self.settings = {"composio_api_key": self.api_key, "composio_base_url": self.url}
        self.environment = {name.upper(): value for name, value in self.settings.items()}

    def __enter__(self) -> Self:
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_exception: object) -> None:
        self._server.shutdown()
        self._server.server_close()

    def connect(self, user: str, toolkit: str, status: str = "ACTIVE") -> str:
        """Gives a user an account, as if they had signed in. Returns the account's id."""
        account_id, now = f"ca_{uuid.uuid4().hex[:12]}", datetime.now(UTC).isoformat()
        self.accounts[account_id] = {
            "id": account_id,
            "user_id": user,
            "toolkit": {"slug": toolkit},
            "auth_config": {"id": f"ac_{toolkit}", "auth_scheme": "OAUTH2", "is_disabled": False},
            "status": status,
            "status_reason": None,
            "is_disabled": False,
            "data": {},
            "created_at": now,
            "updated_at": now,
        }
        return account_id

    def add_tool(
        self,
        slug: str,
        run: Callable[[JsonObject], JsonObject],
        *,
        description: str = "",
        schema: JsonObject | None = None,
        read_only: bool = False,
    ) -> None:
        """Adds a tool to the toolkit that is the slug's first word.

        A `ValueError` from `run` makes a failed call.
        """
        toolkit = slug.partition("_")[0].lower()
        listed = {
            "slug": slug,
            "name": slug,
            "description": description,
            "toolkit": {"slug": toolkit, "name": toolkit, "logo": ""},
            "input_parameters": schema or SCHEMAS.get(slug, {"type": "object"}),
            "output_parameters": {},
            "tags": ["readOnlyHint"] if read_only else [],
            "version": "20260101_00",
        }
        self._tools[slug] = (listed, run)

    def _answer(self, method: str, path: str, query: Query, body: JsonObject) -> JsonObject:
        toolkits = sorted({listed["toolkit"]["slug"] for listed, _ in self._tools.values()})
        wanted = query.get("toolkit_slug", toolkits)
        match method, path.removeprefix(API).split("/")[1:]:
            case "GET", ["auth_configs"]:
                slugs = [slug for slug in toolkits if slug in wanted]
                return _page([{"id": f"ac_{s}", "toolkit": {"slug": s}} for s in slugs], query)
            case "GET", ["tools"]:
                tools = [listed for listed, _ in self._tools.values()]
                return _page([tool for tool in tools if tool["toolkit"]["slug"] in wanted], query)
            case "POST", ["tools", "execute", slug] if slug in self._tools:
                return self._execute(slug, body)
            case "GET", ["connected_accounts"]:
                return _page([a for a in list(self.accounts.values()) if _fits(a, query)], query)
            case "POST", ["connected_accounts", "link"]:
                return self._link(body, toolkits)
            case "DELETE", ["connected_accounts", account_id] if account_id in self.accounts:
                del self.accounts[account_id]
                if query.get("revoke_on_delete") == ["true"]:
                    self.revoked.append(account_id)
                return {"success": True}
        raise ApiError(404, f"Not found: {method} {path}")

    def _link(self, body: JsonObject, toolkits: list[str]) -> JsonObject:
        if (toolkit := body["auth_config_id"].removeprefix("ac_")) not in toolkits:
            raise ApiError(404, f"Auth config {body['auth_config_id']} not found")
        account_id = self.connect(body["user_id"], toolkit, "INITIATED")
        page = urlencode({"account": account_id, "callback": body.get("callback_url", "")})
        return {
            "connected_account_id": account_id,
            "link_token": account_id,
            "redirect_url": f"{self.url}/sign-in?{page}",
            "expires_at": "2100-01-01T00:00:00Z",
        }

    def _execute(self, slug: str, body: JsonObject) -> JsonObject:
        listed, run = self._tools[slug]
        own = {"user_ids": [body.get("user_id", "")], "toolkit_slugs": [listed["toolkit"]["slug"]]}
        account = self.accounts.get(body.get("connected_account_id", ""))
        if not account or not _fits(account, {**own, "statuses": ["ACTIVE"]}):
            raise ApiError(400, "No connected account found for this user and toolkit")
        execution = ExecutedCall(slug, account["user_id"], account["id"], body.get("arguments", {}))
        self.executed.append(execution)
        try:
            if self.strict:
                _check_fields(execution.arguments, listed["input_parameters"])
            result = {"successful": True, "data": run(execution.arguments), "error": None}
        except ValueError as error:
            result = {"successful": False, "data": {}, "error": str(error)}
        self.after_execute(execution)
        return {**result, "log_id": f"log_{len(self.executed)}"}

    def _send_email(self, arguments: JsonObject) -> JsonObject:
        if "@" not in arguments.get("recipient_email", ""):
            raise ValueError("Invalid To header")
        self.sent.append(_renamed(arguments, message_body="body"))
        return {"id": f"sent{len(self.sent)}", "labelIds": ["SENT"]}

    def _fetch_emails(self, arguments: JsonObject) -> JsonObject:
        mails = [{"messageId": f"m{number}", **mail} for number, mail in enumerate(self.inbox)]
        found = _matching(mails, arguments.get("query", ""))
        start = int(arguments.get("page_token", 0))
        end = start + arguments.get("max_results", 1)
        more = str(end) if end < len(found) else None
        return {"messages": found[start:end], "nextPageToken": more}

    def _post(self, arguments: JsonObject) -> JsonObject:
        self.posts.append(_renamed(arguments, markdown_text="text", fallback_text="text"))
        return {"ok": True, "channel": arguments.get("channel"), "ts": f"{len(self.posts)}.000100"}

    def _search_posts(self, arguments: JsonObject) -> JsonObject:
        found = _matching(self.posts, arguments.get("query", ""))
        matches = found[: arguments.get("count", 1)]
        return {"ok": True, "messages": {"total": len(found), "matches": matches}}


def _check_fields(arguments: JsonObject, schema: JsonObject) -> None:
    if unknown := [name for name in arguments if name not in schema.get("properties", arguments)]:
        raise ValueError(f"Unsupported field(s): {', '.join(unknown)}")
    if missing := [name for name in schema.get("required", []) if name not in arguments]:
        raise ValueError(f"Missing field(s): {', '.join(missing)}")


def _renamed(arguments: JsonObject, **new_names: str) -> JsonObject:
    return {new_names.get(name, name): value for name, value in arguments.items()}


def _matching(messages: list[JsonObject], query: str) -> list[JsonObject]:
    """Returns the messages that have every term of the query. `is:unread` counts as `unread`."""
    terms = re.sub(r'\w+:|"', "", query.lower()).split()
    return [m for m in messages if all(term in str(list(m.values())).lower() for term in terms)]


def _fits(account: JsonObject, query: Query) -> bool:
    values = {
        "user_ids": account["user_id"],
        "toolkit_slugs": account["toolkit"]["slug"],
        "auth_config_ids": account["auth_config"]["id"],
        "statuses": account["status"],
    }
    return all(
        value in query[name] or value in query[name][0].split(",")
        for name, value in values.items()
        if name in query
    )


def _page(items: list[JsonObject], query: Query) -> JsonObject:
    start = int(query.get("cursor", ["0"])[0])
    end = start + PAGE_SIZE
    return {
        "items": items[start:end],
        "next_cursor": str(end) if end < len(items) else None,
        "current_page": start // PAGE_SIZE + 1,
        "total_pages": -(-len(items) // PAGE_SIZE),
        "total_items": len(items),
    }


class _ComposioHandler(BaseHTTPRequestHandler):
    def __init__(self, composio: ComposioStandIn, *given: Any) -> None:
        self._composio = composio
        super().__init__(*given)

    def do_GET(self) -> None:
        url, composio = urlsplit(self.path), self._composio
        query = parse_qs(url.query)
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        try:
            if url.path == "/sign-in":
                self._sign_in(query)
            elif self.headers.get("x-api-key") != composio.api_key:
                raise ApiError(401, f"Invalid API key: {self.headers.get('x-api-key')}")
            else:
                self._send(200, composio._answer(self.command, url.path, query, body))
        except ApiError as error:
            self._send(error.status, {"error": {"message": str(error), "status": error.status}})
        except ConnectionError:
            pass  # The caller has gone.

    do_POST = do_DELETE = do_GET

    def _sign_in(self, query: Query) -> None:
        """Activates an account. Opening the page counts as consent."""
        account_id = query["account"][0]
        self._composio.accounts[account_id]["status"] = "ACTIVE"
        result = {"status": "success", "connected_account_id": account_id}
        if callback := query.get("callback"):
            self._send(302, {}, Location=f"{callback[0]}?{urlencode(result)}")
        else:
            self._send(200, result)

    def _send(self, status: int, answer: JsonObject, **headers: str) -> None:
        body = json.dumps(answer).encode()
        self.send_response(status)
        headers |= {"Content-Type": "application/json", "Content-Length": str(len(body))}
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        pass
