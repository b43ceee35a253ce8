"""KV offload: keeps cache blocks in host memory, on disk and in shared stores, and brings them back."""
