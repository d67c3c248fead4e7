"""The home folder."""

from pathlib import Path

from runwright.errors import Unavailable
from runwright.settings.core import CoreSettings


def create_home(settings: CoreSettings) -> Path:
    """Make sure that the home exists and that only its owner can enter it."""
    try:
        settings.home.mkdir(mode=0o700, parents=True, exist_ok=True)
        settings.home.chmod(0o700)
    except OSError as error:
        raise Unavailable(
            f"Can't use {settings.home} as the home: {error.strerror}. "
            "Set RUNWRIGHT_HOME to a folder of your own."
        ) from None
    return settings.home
