"""The home's secrets, in the Python API."""

import asyncio

from runwright.api.base import UserApi
from runwright.home.secrets import StoredSecret, delete_secret, list_secrets, set_secret


class SecretsApi(UserApi):
    """Keys in the home. They belong to the home, and not to a user. None can be read back."""

    async def set(self, name: str, value: str) -> StoredSecret:
        """Store a value, which every process uses from now on in place of the variable `name`."""
        return await asyncio.to_thread(set_secret, self._app.settings, name, value)

    async def delete(self, name: str) -> None:
        await asyncio.to_thread(delete_secret, self._app.settings, name)

    async def list(self) -> list[StoredSecret]:
        return await asyncio.to_thread(list_secrets, self._app.settings)
