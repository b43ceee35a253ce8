"""The report, as Markdown."""

from dataclasses import dataclass, field

from ci.gpu_check.steps import Outcome

_HEAD, _TAIL = 20_000, 40_000  # characters that are kept of a long output


@dataclass
class Report:
    emulated: str | None  # the target that the CPU stands in for
    facts: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    outcomes: dict[str, Outcome] = field(default_factory=dict)

    @property
    def passed(self) -> bool:
        """A rehearsal skips the tests that need a card. On a card, to skip them all would prove nothing."""
        good = ("passed", "skipped") if self.emulated else ("passed",)
        return all(outcome.status in good for outcome in self.outcomes.values())

    def opening(self) -> str:
        lines = ["# GPU check", ""]
        if self.emulated:
            lines = [f"# GPU check: emulated {self.emulated}", ""]
            lines += [
                "This is a rehearsal on a CPU. Nothing ran on a GPU, and it says nothing about speed.",
                "",
            ]
        lines += ["| | |", "|---|---|", *(_row(name, value) for name, value in self.facts.items()), ""]
        if self.warnings:
            lines += ["## Missing or out of date", "", *(f"- {line}" for line in self.warnings), ""]
        return "\n".join(lines)

    def summary(self) -> str:
        lines = [f"## Result: {'passed' if self.passed else 'NOT passed'}", ""]
        lines += ["| step | status | seconds | note |", "|---|---|---|---|"]
        lines += [_row(o.name, o.status, f"{o.seconds:.0f}", o.note) for o in self.outcomes.values()]
        return "\n".join([*lines, ""])

    def markdown(self) -> str:
        sections = (section(outcome) for outcome in self.outcomes.values() if outcome.output.strip())
        return "\n".join([self.opening(), self.summary(), *sections])


def section(outcome: Outcome) -> str:
    text = "\n".join(line.rstrip() for line in outcome.output.strip().splitlines())
    if len(text) > _HEAD + _TAIL:
        text = f"{text[:_HEAD]}\n[{len(text) - _HEAD - _TAIL} characters are left out]\n{text[-_TAIL:]}"
    return f"## {outcome.name}: {outcome.status}\n\n````text\n{text}\n````\n"


def _row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|").replace("\n", " ") for cell in cells) + " |"
