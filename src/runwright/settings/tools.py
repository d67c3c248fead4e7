"""Other MCP servers, Composio and tool policy."""

from runwright.settings.group import SettingsGroup


class ToolSettings(SettingsGroup):
    pass
