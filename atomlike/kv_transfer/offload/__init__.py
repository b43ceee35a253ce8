"""KV offload: keeps cache blocks in host memory, on disk and in shared stores, and brings them back.

The engine's `BlockStore` (connector.py) names blocks (namespace.py), sends each job to the ranks
(messages.py), and merges their answers. In a rank, endpoint.py hands the jobs to rank_store.py, which copies
blocks (copier.py) between the pools and the tiers (tiers/). Every tier but host memory can be slow, fail or
hang, and so is used through slow_tier.py.
"""
