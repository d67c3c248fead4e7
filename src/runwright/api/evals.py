"""Evals: suites of cases, scored in the sandbox."""

import asyncio
from collections.abc import Sequence
from pathlib import Path

from runwright.api.base import UserApi
from runwright.evals.files import FilePath
from runwright.evals.job import parse_options
from runwright.evals.report import Report
from runwright.evals.suite import Source


class EvalsApi(UserApi):
    async def run(
        self,
        suite: Source,
        *,
        samples: Source | None = None,
        modes: Sequence[str] = (),
        models: Sequence[str] = (),
        repeat: int = 1,
        limit: int | None = None,
        max_usd: float | None = None,
        max_tokens: int | None = None,
        timeout: float | None = None,
        baseline: FilePath | Report | None = None,
    ) -> Report:
        """Run an eval to its end, as `runwright eval` does. Cancelling this cancels it.

        `suite` and `samples` are each a file, or a list of what its lines would hold. With a
        `baseline`, the report's `fell` says whether there was a significant fall.
        """
        options = parse_options(
            modes=modes,
            models=models,
            repeat=repeat,
            limit=limit,
            max_usd=max_usd,
            max_tokens=max_tokens,
            timeout=timeout,
        )
        return await self._app.evals.run(self._user, suite, samples, options, baseline)

    async def report(self, run_id: str) -> Report:
        """The results of an eval so far, whichever process runs it."""
        return await self._app.evals.report(self._user, run_id)

    async def plot(self, report: Report, path: FilePath) -> None:
        """Draw quality against cost, as .png, .svg or .pdf. It needs the extra `plot`."""
        from runwright.evals.plot import draw

        await asyncio.to_thread(draw, report, Path(path).expanduser())
