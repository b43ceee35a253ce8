"""`make gpu-check`: the first run on a card, within a fixed time, written up as one report.

The program itself uses only the standard library, so that it can say what else is missing. Everything that
loads torch runs in a child process.
"""

from pathlib import Path

ROOT = Path(__file__).parents[2]
