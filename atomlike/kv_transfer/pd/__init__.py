"""Moves KV from a prefill server to a decode server."""
