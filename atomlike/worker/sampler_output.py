"""A step's tokens and logprobs while they are still tensors. Reading them waits for the device."""

from collections.abc import Iterator

import torch
from msgspec import Struct, structs
from torch import Tensor

from atomlike.protocol.plan import Logprobs, ModelRunnerOutput, SampledToken


class LogprobsTensors(Struct):
    """The logprobs of some rows: of one token in each, and of the k most likely tokens."""

    logprobs: Tensor  # float32 [rows]
    top_ids: Tensor  # int64 [rows, k]
    top_logprobs: Tensor  # float32 [rows, k]
    ranks: Tensor  # int32 [rows]

    def read(self) -> Iterator[Logprobs]:
        return map(Logprobs, *(tensor.tolist() for tensor in structs.astuple(self)))


class SamplerOutput(Struct):
    # int32 [sum(num_samples) + 2 * len(first_token_pairs)]. The plan's sampled rows come first. Each pair
    # then has the token with stop tokens masked, and the token with them allowed.
    token_ids: Tensor | None = None
    host_token_ids: list[int] = []  # in its place, if no tensor was ever made
    num_steps: int = 1
    # Each with the indices into `token_ids` of the rows that it describes.
    logprobs: list[tuple[list[int], LogprobsTensors]] = []
    # Each with its sequence index. A long prompt has several chunks, in order.
    prompt_logprobs: list[tuple[int, LogprobsTensors]] = []
    first_token_pairs: list[int] = []  # the sequence indices that asked for a pair
    hidden_sums: dict[int, Tensor] = {}  # by sequence index: float64 [hidden_size]
    mono: bool = False  # whether the step ran on mono
    num_rejected: Tensor | None = None  # int32 [sequences], if the plan has drafts
    drafted: list[int] = []  # the sequence indices that have a row in the next two
    draft_token_ids: Tensor | None = None  # int32 [len(drafted), drafts]
    draft_confidences: Tensor | None = None  # float32, of the same shape

    def sampled(self) -> Tensor:
        """`token_ids`, which is made now if there was none."""
        if self.token_ids is None:
            self.token_ids = torch.tensor(self.host_token_ids, dtype=torch.int32)
        return self.token_ids

    def read(self) -> ModelRunnerOutput:
        def by_sequence(rows: Tensor | None) -> dict[int, list]:
            return {} if rows is None else dict(zip(self.drafted, rows.tolist(), strict=True))

        token_ids = self.host_token_ids if self.token_ids is None else self.token_ids.tolist()
        logprobs = {
            row: entry
            for rows, tensors in self.logprobs
            for row, entry in zip(rows, tensors.read(), strict=True)
        }
        prompt_logprobs: dict[int, list[Logprobs]] = {}
        for sequence, tensors in self.prompt_logprobs:
            prompt_logprobs.setdefault(sequence, []).extend(tensors.read())
        first_token_pairs = {}
        for sequence in reversed(self.first_token_pairs):  # this takes the pairs' rows off the end
            allowed, masked = (
                SampledToken(token_ids.pop(), logprobs.pop(len(token_ids), None)) for _ in range(2)
            )
            first_token_pairs[sequence] = masked, allowed
        return ModelRunnerOutput(
            sampled_token_ids=token_ids,
            num_steps=self.num_steps,
            mono=self.mono,
            logprobs=logprobs,
            prompt_logprobs=prompt_logprobs,
            first_token_pairs=first_token_pairs,
            hidden_sums={sequence: total.numpy().tobytes() for sequence, total in self.hidden_sums.items()},
            num_rejected=[] if self.num_rejected is None else self.num_rejected.tolist(),
            draft_token_ids=by_sequence(self.draft_token_ids),
            draft_confidences=by_sequence(self.draft_confidences),
        )
