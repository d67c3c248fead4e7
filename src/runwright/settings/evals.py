"""Limits of evals."""

from pydantic import ByteSize, Field

from runwright.settings.group import MIB
from runwright.settings.runs import RunSettings


class EvalSettings(RunSettings):
    eval_file_limit: ByteSize = Field(
        ByteSize(100 * MIB), gt=0, description="A suite, samples or baseline file, once unpacked."
    )
    max_eval_attempts: int = Field(
        100_000, ge=1, description="Answers in one eval: cases times variants times repeats."
    )
    eval_timeout: float = Field(24 * 3600, gt=0, description="Seconds for a whole eval.")
    eval_workers: int | None = Field(
        None, ge=1, description="Checks that one eval runs at once. Unset: one for each core."
    )
    eval_significance: float = Field(
        0.05, gt=0, lt=1, description="The p-value below which a fall from a baseline counts."
    )
