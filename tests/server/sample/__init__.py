"""runwright with one more toolset, whose tools do exactly what a test of the server needs."""

import sys
from pathlib import Path

SAMPLE = [sys.executable, str(Path(__file__).with_name("launch.py"))]
OPTIONS = {"program": SAMPLE, "toolsets": "sample"}
