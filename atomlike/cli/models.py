"""`atomlike models`: lists the supported architectures."""

import argparse

from atomlike.models.registry import FAMILIES


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "A checkpoint names its architecture in config.json."


def run(args: argparse.Namespace) -> int:
    rows = [(architecture, family.name) for family in FAMILIES for architecture in family.architectures]
    width = max(len(architecture) for architecture, _ in rows)
    for architecture, family in [("ARCHITECTURE", "FAMILY"), *rows]:
        print(f"{architecture:{width}}  {family}")
    print("\nWeights: bfloat16, float16, float32, FP8 (per tensor, channel or block) and MXFP4.")
    return 0
