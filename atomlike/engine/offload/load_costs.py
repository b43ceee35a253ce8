"""Decides from recent timings whether loading some tokens is quicker than computing them."""

from atomlike.config import TierName

_KEPT_PER_STEP = 0.9  # the weight that earlier prefill steps keep at each new one
_SLOWER_WEIGHT = 0.25  # the weight of a load that was slower than expected
# A tier that is never loaded from is never timed again. So each load that is skipped lowers its estimate.
_KEPT_PER_SKIP = 0.95


class LoadCosts:
    """A load has a fixed cost, such as a recurrent state's, so it is compared with loads of about its size.

    Whatever has not been timed yet is tried.
    """

    def __init__(self) -> None:
        self._prefill_s = self._prefill_tokens = 0.0  # both sums decay
        self._load_s: dict[tuple[TierName, int], float] = {}  # for a token, by tier and by power of two

    def record_prefill(self, num_tokens: int, seconds: float) -> None:
        self._prefill_s = self._prefill_s * _KEPT_PER_STEP + seconds
        self._prefill_tokens = self._prefill_tokens * _KEPT_PER_STEP + num_tokens

    def record_load(self, tier: TierName, num_tokens: int, seconds: float) -> None:
        """Noise only ever slows a load down, so a quicker timing is believed at once."""
        key, each_s = (tier, num_tokens.bit_length()), seconds / num_tokens
        expected_s = self._load_s.get(key, each_s)
        self._load_s[key] = min(each_s, expected_s + _SLOWER_WEIGHT * (each_s - expected_s))

    def record_skip(self, tier: TierName, num_tokens: int) -> None:
        self._load_s[tier, num_tokens.bit_length()] *= _KEPT_PER_SKIP

    def is_worth_loading(self, tier: TierName, num_tokens: int) -> bool:
        return self._load_s.get((tier, num_tokens.bit_length()), 0) * self._prefill_tokens <= self._prefill_s
