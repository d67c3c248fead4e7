"""Started by a watched folder. See docs/writing-a-job.md."""

from pathlib import Path

from sandbox_py import each, job
from sandbox_py.servers import mail


async def main(to: str) -> list[str]:
    """Mail each new invoice to the accountant."""

    async def send(path: Path) -> str:
        if not path.read_bytes().startswith(b"%PDF"):
            raise ValueError(f"{path.name} is not a PDF")
        subject = f"Invoice {path.stem}"
        await mail.send_email("default", [to], subject, "It is attached.", attachments=[str(path)])
        return path.name

    return await each(job.event.paths, send, key=lambda path: path.name)
