"""Moves KV cache between servers, and to slower memory.

`transports/` writes bytes into another process's memory, `rdma/` chooses NICs for it, and `pd/` uses it for
prefill/decode disaggregation. `offload/` keeps blocks in host memory, on disk and in shared stores. An engine
talks to its ranks and to its peers over a side channel (channel.py).
"""
