from tests.support.server import eventually


class Gate:
    """The test's side of the sample tool `gate`."""

    def __init__(self, folder):
        folder.mkdir(exist_ok=True)
        self._folder = folder
        self.arguments = {"folder": str(folder)}

    def open(self):
        (self._folder / "open").touch()

    async def reached(self):
        await self._made("started")

    async def cleaned_up(self):
        await self._made("cleaned")

    async def _made(self, name):
        async def exists():
            return (self._folder / name).exists()

        await eventually(exists)
