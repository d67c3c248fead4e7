"""Signing in to Slack, Gmail and other providers. Composio keeps the tokens."""

from mcp_agent._client import client_for


class OAuthManager:
    @classmethod
    def start_oauth(cls, provider: str, user_id: str, redirect_uri: str | None = None) -> str:
        """Return the sign-in URL. Afterwards Composio sends the user to `redirect_uri`."""
        with client_for(user_id) as client:
            return str(client.tools.start_connecting(provider, redirect_uri).url)

    @classmethod
    def finalize_connected_account(
        cls, provider: str, user_id: str, connected_account_id: str
    ) -> None:
        """Wait until the account is active, and use it. Raises `ValueError` if it is another's."""
        with client_for(user_id) as client:
            client.tools.finish_connecting(provider, connected_account_id)

    @classmethod
    def is_authorized(cls, provider: str, user_id: str) -> bool:
        with client_for(user_id) as client:
            return bool(client.tools.is_connected(provider))

    @classmethod
    def disconnect(cls, provider: str, user_id: str) -> None:
        with client_for(user_id) as client:
            client.tools.disconnect(provider)
