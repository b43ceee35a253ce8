"""Decides which KV cache blocks each sequence uses. The memory itself belongs to the workers."""
