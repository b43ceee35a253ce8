"""`atomlike render`: prints a recipe as a shell script, a Slurm script or Kubernetes manifests."""

import argparse
import io
import sys
from pathlib import Path

from atomlike.deploy.kubernetes import render_kubernetes
from atomlike.deploy.recipe import load_recipe
from atomlike.deploy.scripts import render_shell, render_slurm

_RENDERERS = {"slurm": render_slurm, "k8s": render_kubernetes, "shell": render_shell}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", type=Path, help="a recipe's YAML file")
    parser.add_argument("--to", choices=_RENDERERS, default="shell", help="default: shell")


def run(args: argparse.Namespace) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # The output is a file, which must not depend on the locale.
        sys.stdout.reconfigure(encoding="utf-8")
    print(_RENDERERS[args.to](load_recipe(args.recipe)), end="")
    return 0
