"""Rewrites a conversation into one that a chat template shows whole.

Each step changes only what the template would refuse or drop, so other conversations are rendered as they
came. A step changes a turn where it stands if it can, so that the turns before it keep their prefix.
"""

import hashlib
import json
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from pydantic_core import from_json

from atomlike.text.template_probe import TemplateCapabilities
from atomlike.text.turns import RESULT_ROLES, SYSTEM_ROLES, Turn

_NINE_CHARACTERS = re.compile(r"[\w-]{9}")


def fit_history(turns: list[Turn], can: TemplateCapabilities, knows_developer: bool) -> list[Turn]:
    """Return the turns to render. The given ones may be changed."""
    roles = {turn.role for turn in turns}
    if not roles.isdisjoint(RESULT_ROLES) or any(turn.calls for turn in turns):
        _fit_calls(turns, can)
        _fit_results(turns, can)
        _fit_ids(turns, can)
    if not roles.isdisjoint(SYSTEM_ROLES):
        turns = _place_instructions(turns, can, knows_developer)
    if any(len(turn.calls) > 1 for turn in turns) and not can.shows("user calls"):
        turns = list(_one_call_each(turns))
    if any(turn.calls and any(turn.texts) for turn in turns):
        turns = list(_show_text_beside_calls(turns, can))
    _add_first_question(turns, can)
    turns = _alternate(turns, can)
    if turns[0].role == "system" and turns[-1].role != "user" and len(turns) > 2:
        _keep_system_prompt(turns, can)
    return turns


def _fit_calls(turns: list[Turn], can: TemplateCapabilities) -> None:
    for turn in turns:
        for call in turn.calls:
            call["function"]["arguments"] = _arguments(call["function"]["arguments"], can)
        if turn.calls and not can.calls:
            written = [_json(call["function"]) for call in turn.calls]
            turn.texts, turn.as_parts, turn.calls = [*filter(None, turn.texts), *written], False, []


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _arguments(given: Any, can: TemplateCapabilities) -> Any:
    if can.string_arguments:
        return given if isinstance(given, str) else _json(given)
    try:
        value = json.loads(given) if isinstance(given, str) else given
    except (ValueError, RecursionError):
        value = given  # Agents send back calls that `max_tokens` cut short.
    if isinstance(value, dict) or not can.calls:
        return value
    if isinstance(value, str):
        return value if can.cut_arguments else _as_object(value)
    return value if can.list_arguments else {"arguments": value}


def _as_object(text: str) -> dict[str, Any]:
    """Close an object that was cut short. If that would lose any of it, make all of it one argument."""
    try:
        value = from_json(text, allow_partial="trailing-strings")
    except (ValueError, TypeError):  # A lone surrogate raises TypeError.
        value = None
    written = "".join(text.split()).rstrip(",")
    if isinstance(value, dict) and "".join(_json(value).split()).startswith(written):
        return value
    return {"arguments": text} if written else {}


def _fit_results(turns: list[Turn], can: TemplateCapabilities) -> None:
    """A result that the template has no place for becomes a user's turn."""
    num_calls = num_results = 0
    for turn in turns:
        if turn.role == "assistant":
            num_calls, num_results = len(turn.calls), 0
        elif turn.role in RESULT_ROLES:
            num_results += 1
            if turn.role != "tool" and can.shows(f"user call {turn.role}"):
                continue
            if num_results <= num_calls or not can.calls:
                sample = "user call tool"
            else:
                sample = "user call tool tool" if num_calls else "user assistant tool"
            turn.role = "tool" if can.shows("user call tool") and can.shows(sample) else "user"


def _fit_ids(turns: list[Turn], can: TemplateCapabilities) -> None:
    """A result that names no call gets the id of the call in its position."""

    def fit(holder: dict[str, Any], key: str, default: Any) -> None:
        given = holder.get(key)
        if given is None:
            if can.no_id:
                return
            given = default
        if not (isinstance(given, str) and (can.any_id or _NINE_CHARACTERS.fullmatch(given))):
            given = hashlib.sha256(ascii(given).encode()).hexdigest()[:9]
        holder[key] = given

    unanswered: deque[Any] = deque()
    for i, turn in enumerate(turns):
        if turn.role == "assistant":
            for j, call in enumerate(turn.calls):
                fit(call, "id", (i, j))
            unanswered = deque(call.get("id") for call in turn.calls)
        elif turn.role == "tool":
            fit(turn.fields, "tool_call_id", unanswered.popleft() if unanswered else i)


def _place_instructions(turns: list[Turn], can: TemplateCapabilities, knows_developer: bool) -> list[Turn]:
    """Move each system or developer message that the template would not show into a turn that it does."""
    placed: list[Turn] = []
    start, between_questions = _count_preamble(turns), _between_questions(turns)
    for i, turn in enumerate(turns):
        if turn.role in SYSTEM_ROLES:
            before = "" if i == 0 else "system" if i < start else "user assistant"
            if i in between_questions and not can.shows(f"{before} system user"):
                before = "user"
            if turn.role == "system" or not (knows_developer and can.shows(f"{before} developer user")):
                # Moving a later system message up is the template's own rule. It has none for a developer's.
                would_move = i > start and turn.role == "developer" and can.moves_system_up
                turn.role = "system" if can.shows(f"{before} system user") and not would_move else "user"
            is_in_loop = i > start and placed[-1].role == "tool"
            if turn.role == "user" and (0 < i < start or (is_in_loop and not can.user_in_tool_loop)):
                placed[-1].add_paragraph(turn.texts)
                continue
        placed.append(turn)
    return placed


def _count_preamble(turns: list[Turn]) -> int:
    return next((i for i, turn in enumerate(turns) if turn.role not in SYSTEM_ROLES), len(turns))


def _between_questions(turns: list[Turn]) -> set[int]:
    """Find the turns that stand where an answer would. Some templates allow a system message only there."""
    counted = [i for i, turn in enumerate(turns) if turn.role not in RESULT_ROLES and not turn.calls]
    roles = ["", *(turns[i].role for i in counted), "user"]
    return {i for at, i in enumerate(counted) if roles[at] == roles[at + 2] == "user"}


def _one_call_each(turns: list[Turn]) -> Iterator[Turn]:
    """Give each call a turn, followed by its result. Such templates tell by order what a result is for."""
    pending = deque(turns)
    while pending:
        turn = pending.popleft()
        if len(turn.calls) < 2:
            yield turn
            continue
        positions = {repr(call.get("id")): i for i, call in enumerate(turn.calls)}
        if len(positions) < len(turn.calls):
            positions = {}
        results: list[list[Turn]] = [[] for _ in turn.calls]
        count = 0
        while pending and pending[0].role in RESULT_ROLES:
            result, in_order = pending.popleft(), min(count, len(results) - 1)
            results[positions.get(repr(result.fields.get("tool_call_id")), in_order)].append(result)
            count += 1
        for i, call in enumerate(turn.calls):
            yield Turn(turn.role, calls=[call]) if i else replace(turn, calls=[call])
            yield from results[i]


def _show_text_beside_calls(turns: list[Turn], can: TemplateCapabilities) -> Iterator[Turn]:
    answers = (i for i, turn in enumerate(turns) if turn.role == "assistant" and not turn.calls)
    last_answer = max(answers, default=-1)
    for i, turn in enumerate(turns):
        if turn.calls and any(turn.texts):
            # A template may take the text for reasoning, and drop it once an answer has followed.
            is_dropped_later = can.shows("user call tool assistant") and i < last_answer
            if not can.shows("user text+call tool assistant" if is_dropped_later else "user text+call"):
                if can.call_opening:
                    turn.text_before_calls = turn.text
                else:
                    yield Turn(turn.role, turn.texts)
                turn.texts, turn.as_parts = [], False
            elif turn.reasoning and not can.reasoning_beside_text_and_call:
                turn.texts, turn.as_parts, turn.reasoning = [turn.reasoning, "", *turn.texts], False, ""
        yield turn


def _add_first_question(turns: list[Turn], can: TemplateCapabilities) -> None:
    """Put in an empty user's turn, if the template cannot begin without one."""
    start = _count_preamble(turns)
    sample = ["system"] if start else []
    if start < len(turns):
        if turns[start].role == "user":
            return
        sample.append("call" if turns[start].calls else turns[start].role)
        if any(turn.role == "user" for turn in turns):
            sample.append("user")
    if not can.shows(" ".join(sample)):
        turns.insert(start, Turn("user"))


def _alternate(turns: list[Turn], can: TemplateCapabilities) -> list[Turn]:
    """Where a role may not speak twice running, join its turns, or put an empty turn between them.

    Templates that insist on this do not count calls and results, if they know both.
    """
    fitted: list[Turn] = []
    last: Turn | None = None  # This is the last turn that counts.
    thoughts: dict[int, list[str]] = {}  # For each joined turn, this has the reasoning of its parts.
    for turn in turns:
        role = turn.role
        is_preamble = last is None and role in SYSTEM_ROLES
        if is_preamble or role in RESULT_ROLES or (turn.calls and can.shows("user call tool assistant")):
            fitted.append(turn)
            continue
        is_after_calls = bool(fitted) and fitted[-1] is not last and fitted[-1].role not in SYSTEM_ROLES
        is_repeat = role == last.role if last else role == "assistant" and is_after_calls
        if is_repeat and role not in SYSTEM_ROLES:
            twice = f"{role} call tool {role}" if is_after_calls else f"{role} {role}"
            if not can.shows(twice if role == "user" else f"user {twice}"):
                if last and not (is_after_calls or last.calls or turn.calls):
                    last.add_paragraph(turn.texts)
                    thoughts.setdefault(len(fitted) - 1, [last.reasoning]).append(turn.reasoning)
                    continue
                # Some templates find the user's last turn by comparing, so no two of these may be equal.
                fitted.append(Turn("assistant" if role == "user" else "user", fields={"at": len(fitted)}))
        fitted.append(last := turn)
    for i, texts in thoughts.items():
        fitted[i].reasoning = "\n\n".join(filter(None, texts))
    return fitted


def _keep_system_prompt(turns: list[Turn], can: TemplateCapabilities) -> None:
    """Some templates show the system prompt in the user's last turn, but only while no other follows it."""
    question = next((turn for turn in reversed(turns) if turn.role == "user"), None)
    if question and not can.shows("system user assistant"):
        question.texts, question.as_parts = [*turns.pop(0).texts, "", *question.texts], False
