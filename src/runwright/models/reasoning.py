"""Chooses the effort of models that reason, whose thinking counts against the output limit."""

from typing import Any, get_args

from pydantic import BaseModel, field_validator

from runwright.settings.models import Effort

EFFORTS: tuple[Effort, ...] = get_args(Effort)
ROOM: dict[Effort, int] = {
    "none": 0,
    "minimal": 1024,
    "low": 4096,
    "medium": 8192,
    "high": 16_384,
    "xhigh": 32_768,
    "max": 49_152,
}
"""Tokens to allow for thinking."""
ANSWER_SHARE = 0.2
"""The part of an output limit that an effort must leave for the answer."""


class Reasoning(BaseModel):
    """A model's reasoning options, as OpenRouter lists them."""

    mandatory: bool = False
    default_enabled: bool | None = None
    default_effort: Effort | None = None
    supported_efforts: list[Effort] | None = None

    @field_validator("default_effort", "supported_efforts", mode="before")
    @classmethod
    def _known_efforts(cls, listed: Any) -> Any:
        if isinstance(listed, list):
            return [effort for effort in listed if effort in EFFORTS] or None
        return listed if listed in EFFORTS else None

    @property
    def default(self) -> Effort:
        """The effort that the model uses when a request names none."""
        is_off = self.default_enabled is False and not self.mandatory
        return "none" if is_off else self.default_effort or "medium"

    @property
    def may_be_off(self) -> bool:
        """Whether reasoning may be off by default, so that sending an effort could start it."""
        return self.default_enabled is None and not self.mandatory

    @property
    def efforts(self) -> list[Effort]:
        """The efforts that the model supports, lowest first."""
        listed = {*(self.supported_efforts or EFFORTS), self.default}
        return [e for e in EFFORTS if e in listed and not (self.mandatory and e == "none")]

    def nearest(self, wanted: Effort | None) -> Effort:
        """Returns the highest supported effort up to `wanted`, or else the lowest.

        Reasoning is switched off only if `wanted` is "none".
        """
        if wanted is None:
            return self.default
        efforts = [e for e in self.efforts if e != "none" or wanted == "none"] or self.efforts
        return next((e for e in reversed(efforts) if ROOM[e] <= ROOM[wanted]), efforts[0])

    def fitting(self, wanted: Effort, max_tokens: int) -> Effort:
        """Returns the highest effort up to `wanted` that leaves room to answer, or the lowest."""
        room = min(ROOM[wanted], max_tokens * (1 - ANSWER_SHARE))
        return next((e for e in reversed(self.efforts) if ROOM[e] <= room), self.efforts[0])
