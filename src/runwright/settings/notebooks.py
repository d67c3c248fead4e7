"""Limits of notebooks."""

from runwright.settings.group import SettingsGroup


class NotebookSettings(SettingsGroup):
    pass
