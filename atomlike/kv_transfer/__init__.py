"""Moves KV cache between servers.

`transports/` writes bytes into another process's memory, `rdma/` chooses NICs for it, and `pd/` uses it for
prefill/decode disaggregation. Only `pd/` knows about requests, and the others do not import it.
"""
