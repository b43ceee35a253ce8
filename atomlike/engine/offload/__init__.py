"""The engine's side of KV offload: which blocks to save to the tiers, and when to load them again."""
