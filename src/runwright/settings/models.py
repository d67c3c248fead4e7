"""The model provider, picking and spending."""

from runwright.settings.group import SettingsGroup


class ModelSettings(SettingsGroup):
    pass
