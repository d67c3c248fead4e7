"""A client of Smart Spawn's optional API. On `Unavailable`, callers do the work locally."""

import asyncio
from typing import Any, TypeVar

from pydantic import AliasChoices, AliasPath, BaseModel, Field

from runwright.errors import Unavailable
from runwright.json_values import JsonObject
from runwright.models.picker import Needs, Pick
from runwright.models.provider import http_client

T = TypeVar("T", bound=BaseModel)


class ProposedSubtask(BaseModel, coerce_numbers_to_str=True):
    id: str = Field(validation_alias=AliasChoices("id", "step"))
    task: str = Field(validation_alias=AliasChoices("description", "task"))
    model: str = Field(validation_alias=AliasPath("model", "id"))
    depends_on: list[str] = Field([], validation_alias="dependsOn")
    reason: str = ""


class _Recommendation(BaseModel):
    model: str = Field(validation_alias=AliasChoices(AliasPath("model", "id"), "id"))
    reason: str = ""


class _Recommendations(BaseModel):
    data: list[_Recommendation] | _Recommendation


class _Split(BaseModel):
    decomposed: bool
    subtasks: list[ProposedSubtask] = Field(
        [], validation_alias=AliasChoices("steps", AliasPath("dag", "tasks"))
    )


class _Composed(BaseModel):
    prompt: str = Field(validation_alias="fullPrompt", min_length=1)


class SmartSpawn:
    def __init__(self, url: str, timeout: float) -> None:
        self._url = url
        self._timeout = timeout

    async def pick(self, needs: Needs, count: int) -> list[Pick]:
        query = {
            # The GET calls refuse a long task, so they get its category.
            "task": needs.category,
            "budget": "low" if needs.cheaper_than else needs.band,
            "context": needs.context,
            "exclude": ",".join(needs.exclude),
            "count": count if count > 1 else None,
        }
        params = _without_empty(query)
        path = "/recommend" if count > 1 else "/pick"
        data = (await self._call(_Recommendations, "GET", path, params=params)).data
        return [
            Pick(model=choice.model, reason=f"Smart Spawn: {choice.reason}")
            for choice in (data if isinstance(data, list) else [data])
        ]

    async def split(self, needs: Needs, max_parallel: int | None) -> list[ProposedSubtask]:
        """Splits a task into steps, or with `max_parallel` a graph. Empty if it is best whole."""
        body = {"task": needs.task, "budget": needs.band, "context": needs.context}
        sent = _without_empty(body | {"maxParallel": max_parallel})
        path = "/swarm" if max_parallel else "/decompose"
        split = await self._call(_Split, "POST", path, json=sent)
        return split.subtasks if split.decomposed else []

    async def compose_role(self, task: str, role: JsonObject) -> str:
        """Returns the task with the role's instructions around it."""
        body = {"task": task, **role}
        return (await self._call(_Composed, "POST", "/roles/compose", json=body)).prompt

    async def is_reachable(self) -> bool:
        try:
            await self._send("GET", "/status")
        except Unavailable:
            return False
        return True

    async def _call(self, shape: type[T], method: str, path: str, **options: Any) -> T:
        content = await self._send(method, path, **options)
        try:
            return shape.model_validate_json(content)
        except ValueError:
            raise Unavailable(f"Smart Spawn's reply to {path} had an unknown shape") from None

    async def _send(self, method: str, path: str, **options: Any) -> bytes:
        import httpx2

        try:
            async with asyncio.timeout(self._timeout), http_client(self._url) as http:
                response = await http.request(method, path, **options)
        except (httpx2.HTTPError, httpx2.InvalidURL, TimeoutError) as error:
            raise Unavailable(f"Smart Spawn did not answer ({type(error).__name__})") from None
        if not response.is_success:
            raise Unavailable(f"Smart Spawn answered {path} with error {response.status_code}")
        return response.content


def _without_empty(fields: JsonObject) -> JsonObject:
    return {name: value for name, value in fields.items() if value}
