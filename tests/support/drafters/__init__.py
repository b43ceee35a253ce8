"""Tiny drafters that read a target's hidden states, and plain forwards that share no code with the engine."""

from tests.support.drafters.formats import KINDS, MTP_FAMILIES, tiny_drafter, tiny_mtp
from tests.support.drafters.oracle import Drafts, oracle_drafts
from tests.support.drafters.training import trained_drafter, trained_mtp

__all__ = [
    "KINDS",
    "MTP_FAMILIES",
    "Drafts",
    "oracle_drafts",
    "tiny_drafter",
    "tiny_mtp",
    "trained_drafter",
    "trained_mtp",
]
