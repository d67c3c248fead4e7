"""Limits of runs."""

from runwright.settings.group import SettingsGroup


class RunSettings(SettingsGroup):
    pass
