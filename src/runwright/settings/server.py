"""The MCP server and the web page."""

from runwright.settings.group import SettingsGroup


class ServerSettings(SettingsGroup):
    pass
