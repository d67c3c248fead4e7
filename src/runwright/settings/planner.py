"""The planner."""

from runwright.settings.group import SettingsGroup


class PlannerSettings(SettingsGroup):
    pass
