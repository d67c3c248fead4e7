"""Started by Gitea's webhook. See docs/writing-a-job.md."""

from sandbox_py import job
from sandbox_py.servers import gitea

BUG_WORDS = ("crash", "error", "broken", "fails")


async def main() -> str | None:
    """Label each new issue, and thank its author."""
    event = job.event.json()
    if job.event.headers["X-Gitea-Event"] != "issues" or event["action"] != "opened":
        return None
    issue = event["issue"]
    owner, repo = event["repository"]["full_name"].split("/")
    label = "bug" if any(word in issue["title"].lower() for word in BUG_WORDS) else "question"
    await gitea.issueAddLabel(owner, repo, issue["number"], labels=[label])
    thanks = f"Thank you, @{issue['user']['login']}. This is filed as a {label}."
    await gitea.issueCreateComment(owner, repo, issue["number"], body=thanks)
    return f"#{issue['number']} is a {label}"
