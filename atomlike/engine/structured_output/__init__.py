"""Grammars that limit which tokens a sequence may sample."""
