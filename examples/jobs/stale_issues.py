"""Started at a set time. See docs/writing-a-job.md."""

from datetime import timedelta

from sandbox_py import each, job
from sandbox_py.servers import gitea


async def main(owner: str, repo: str, days: int = 30) -> list[int]:
    """Label the issues that have been quiet for so many days, and tell me which."""
    before = (job.scheduled_at - timedelta(days=days)).isoformat(timespec="seconds")
    quiet, page = [], 1
    while page:
        found = await gitea.issueListIssues(owner, repo, type="issues", before=before, page=page)
        quiet += [issue["number"] for issue in found["data"]]
        page = page + 1 if 'rel="next"' in found["headers"].get("link", "") else 0

    async def mark(number: int) -> int:
        await gitea.issueAddLabel(owner, repo, number, labels=["stale"])
        return number

    marked = await each(quiet, mark, key=lambda number: (owner, repo, number))
    if marked:
        await job.notify(f"{len(marked)} more issues of {owner}/{repo} are stale")
    return marked
