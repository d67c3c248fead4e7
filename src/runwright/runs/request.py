"""What a user asks for in a multi-model run."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    WithJsonSchema,
    model_validator,
)

from runwright.errors import InvalidInput, describe_problems
from runwright.settings.group import AnyCase, CommaList
from runwright.settings.models import MIN_OUTPUT_TOKENS, Effort

KIND = "ask"
MAX_MEMBERS = 5
MAX_FILES = 100
MAX_HINT_LENGTH = 10_000

Check = Annotated[str, AfterValidator(lambda source: source.removeprefix("\ufeff"))]
# No ordinary request comes near these limits, so the schema leaves them out to save tokens.
_TEXT = {"type": "string"}
Hint = Annotated[str, Field(max_length=MAX_HINT_LENGTH), WithJsonSchema(_TEXT)]
Hints = Annotated[list[Hint], WithJsonSchema({"type": "array", "items": _TEXT})]
Mode = Annotated[Literal["single", "collective", "cascade", "plan", "swarm"], AnyCase]
MergeStyle = Annotated[Literal["concise", "detailed", "decision"], AnyCase]


class _Strict(BaseModel):
    model_config = ConfigDict(
        extra="forbid", allow_inf_nan=False, validate_by_name=True, defer_build=True
    )


class Role(_Strict):
    persona: Hint | None = None
    stack: Hints = Field([], max_length=50)
    domain: Hint | None = None
    format: Hint | None = None
    guardrails: Hints = Field([], max_length=50)


class Merge(_Strict):
    style: MergeStyle = "detailed"
    model: str | None = None


class RunRequest(_Strict):
    task: str
    mode: Mode = Field(
        "single",
        description="single: one model. collective: several, merged. cascade: cheap, then strong "
        "if needed. plan: steps in sequence. swarm: a graph of subtasks.",
    )
    budget: Annotated[Literal["low", "medium", "high", "any"], AnyCase] = Field(
        "medium", description="Price band, USD per million prompt tokens: 0-1, 0-5, 2-20, any."
    )
    context: Hint | None = Field(None, description="Picking hints, as typescript,nextjs.")
    collective_count: int | None = Field(
        None, ge=2, le=MAX_MEMBERS, alias="collectiveCount", description="Default 3."
    )
    role: Role | None = None
    merge: Merge = Field(default_factory=Merge)
    models: CommaList = Field([], max_length=MAX_MEMBERS, description="Ids, in order; cheap first.")
    max_usd: float | None = Field(None, ge=0, description="Cost limit.")
    max_tokens: int | None = Field(
        None, ge=MIN_OUTPUT_TOKENS, le=10**7, description="For each reply."
    )
    check: Check | None = Field(
        None,
        description="Sandboxed Python, given the candidate as `answer` and its fenced code as "
        "`code`. Passes unless it raises.",
    )
    files: Hints = Field(
        [], max_length=MAX_FILES, description="Mounted text files. Models can read nothing else."
    )
    reasoning_effort: Annotated[Effort, AnyCase] | None = None

    @model_validator(mode="after")
    def _members_agree(self) -> Self:
        if self.mode == "collective" and len(self.models) > (self.collective_count or MAX_MEMBERS):
            raise ValueError("models names more models than collectiveCount")
        return self

    @property
    def members(self) -> int:
        return self.collective_count or (len(self.models) if len(self.models) > 1 else 3)

    @property
    def named_models(self) -> list[str]:
        return [*self.models, *filter(None, [self.merge.model])]


def parse_request(task: object, options: Mapping[str, Any]) -> RunRequest:
    """Validates options that no interface has checked yet. An option that is None is unset."""
    given = {name: value for name, value in options.items() if value is not None}
    try:
        return RunRequest.model_validate({**given, "task": task})
    except ValidationError as error:
        raise InvalidInput(f"Bad run options. {describe_problems(error)}.") from None
