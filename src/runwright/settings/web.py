"""The web page."""

from pydantic import Field

from runwright.settings.group import SettingsGroup


class WebSettings(SettingsGroup):
    web_link_seconds: float = Field(
        900, gt=0, le=86_400, description="How long the sign-in link of `runwright web` works."
    )
    web_session_days: float = Field(
        14, gt=0, le=400, description="How long a browser stays signed in."
    )
    web_format_limit: int = Field(
        100_000,
        ge=0,
        description="Characters of code, Markdown or HTML that the page formats. More stays plain.",
    )
