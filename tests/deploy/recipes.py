"""The shipped recipes, and edited copies of them."""

from tests.support.processes import ROOT

ALL = sorted((ROOT / "recipes").glob("*/*.yaml"))
PAIR = ROOT / "recipes/cpu/1p1d.yaml"
SINGLE = ROOT / "recipes/cpu/single.yaml"
DYNAMO = ROOT / "recipes/cpu/dynamo.yaml"
AGENTIC = ROOT / "recipes/mi355x/kimi-k3-1p1d-agentic.yaml"
MONO = ROOT / "recipes/mi355x/kimi-k3-1p1d-mono.yaml"
TRIO = ROOT / "recipes/mi355x/deepseek-r1-2p1d.yaml"
R1 = ROOT / "recipes/mi355x/deepseek-r1-fp8-tp8.yaml"
V4 = ROOT / "recipes/mi355x/deepseek-v4-pro-tp8.yaml"


def edited(recipe, folder, *changes):
    """Copies a recipe. Each change is a pair (old, new), and replaces the first occurrence of `old`."""
    text = recipe.read_text("utf-8")
    for old, new in changes:
        assert old in text
        text = text.replace(old, new, 1)
    path = folder / "edited.yaml"
    path.write_text(text, "utf-8")
    return path
