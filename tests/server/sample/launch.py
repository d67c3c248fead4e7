from pathlib import Path

from runwright.cli.main import main
from runwright.server import toolsets

toolsets.__path__.append(str(Path(__file__).with_name("toolsets")))
main()
