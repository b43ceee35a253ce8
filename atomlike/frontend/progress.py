"""The progress bar of a batch."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# This is called with the numbers of prompts that have just finished, and of tokens that have just come.
Advance = Callable[[int, int], None]


@contextmanager
def batch_progress(num_prompts: int, show: object) -> Iterator[Advance]:
    """If `show` is None, the bar is shown only in a terminal or a notebook. It goes to standard error."""
    # rich is slow to import, and `LLM` imports this module before it launches the engine.
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    console = Console(stderr=True)
    if not (console.is_terminal or console.is_jupyter if show is None else show):
        yield lambda prompts, tokens: None
        return
    columns = (
        TextColumn("Processed prompts"),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.fields[rate]}"),
    )
    started, num_tokens = time.monotonic(), 0
    # The caller's own output must stay on the stream that it was written to.
    with Progress(*columns, console=console, refresh_per_second=2, redirect_stdout=False) as progress:
        task = progress.add_task("", total=num_prompts, rate="")

        def advance(prompts: int, tokens: int) -> None:
            nonlocal num_tokens
            num_tokens += tokens
            progress.update(
                task, advance=prompts, rate=f"{num_tokens / (time.monotonic() - started):,.0f} tokens/s"
            )

        yield advance
