"""Twelve small tasks with checks, on which the planner is compared with smolagents' CodeAgent."""

import re
from dataclasses import dataclass, field
from pathlib import Path

MAX_STEPS = 4
MAX_REPLY_TOKENS = 256
FILES = {
    "numbers.txt": "17\n250\n83\n1204\n",
    "door.txt": "The code for the side door is 7391.\n",
    "guests.txt": "Ada\nBruno\nChen\nDara\nEmil\nFatima\nGus\n",
    "orders.csv": "item,price\nlamp,45\ndesk,310\nchair,129\n",
    "config.json": '{"host": "example.org", "port": 8642}\n',
}


@dataclass(frozen=True)
class Task:
    name: str
    text: str
    answer: str | None = None
    """A word or number that the final answer must contain."""
    writes: dict[str, str] = field(default_factory=dict)
    """Files that must exist afterwards, with their text."""

    def is_solved(self, answer: str | None, folder: Path) -> bool:
        plain = re.sub(r"(?<=\d),(?=\d{3})", "", answer or "")
        if self.answer and not re.search(rf"\b{re.escape(self.answer)}\b", plain, re.IGNORECASE):
            return False
        return all(
            (folder / name).is_file() and (folder / name).read_text().strip() == text
            for name, text in self.writes.items()
        )


TASKS = [
    Task("product", "What is 1234 times 5678?", "7006652"),
    Task("squares", "What is the sum of the squares of the whole numbers from 1 to 50?", "42925"),
    Task("sum", "Add up these amounts: 1893, 4471, 902, 15630 and 77.", "22973"),
    Task("multiples", "How many whole numbers from 1 to 1000 are divisible by 7?", "142"),
    Task("digits", "What is the sum of the digits of 2 to the power of 100?", "115"),
    Task("reverse", "Write the word 'lighthouse' backwards.", "esuohthgil"),
    Task("read", "Read the file door.txt. What is the code for the side door?", "7391"),
    Task(
        "file-sum", "The file numbers.txt has one number on each line. What is their sum?", "1554"
    ),
    Task("lines", "The file guests.txt has one name on each line. How many names are there?", "7"),
    Task("csv", "The file orders.csv has the columns item and price. Add up the prices.", "484"),
    Task("json", "Which port is set in the file config.json?", "8642"),
    Task(
        "write",
        "Create the file greeting.txt with the text: good morning",
        writes={"greeting.txt": "good morning"},
    ),
]


def reset_files(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for file in folder.rglob("*"):
        if file.is_file():
            file.unlink()
    for name, text in FILES.items():
        (folder / name).write_text(text)
