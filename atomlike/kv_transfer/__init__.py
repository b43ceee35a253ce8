"""Moves KV cache between servers."""
