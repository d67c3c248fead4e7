"""Logs go to stderr: as text for a person, or one JSON object a line for a collector."""

import json
import logging
from datetime import UTC, datetime

from runwright.settings import Settings

_STANDARD_FIELDS = {*vars(logging.makeLogRecord({})), "message", "asctime", "color_message"}


class _JsonFormatter(logging.Formatter):
    """What a record got as `extra`, such as `user` and `run_id`, becomes fields of its line."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **{key: value for key, value in vars(record).items() if key not in _STANDARD_FIELDS},
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


def configure_logs(settings: Settings, *, service: bool = False) -> None:
    """`service` is for a process that runs unattended."""
    as_json = settings.log_format == "json" or (settings.log_format == "auto" and service)
    level = (settings.log_level or ("info" if service else "warning")).upper()
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter() if as_json else logging.Formatter("%(message)s"))
    # Libraries stay at warnings: below that they log URLs and bodies, which may hold secrets.
    logging.basicConfig(
        handlers=[handler], level="ERROR" if level == "ERROR" else "WARNING", force=True
    )
    logging.getLogger("runwright").setLevel(level)
    logging.captureWarnings(True)
