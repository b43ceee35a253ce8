"""The worker's side of speculative decoding: it verifies drafts, and runs a drafter, on the device."""
