"""Requests that go to every worker, such as /start_profile."""

import asyncio
from typing import Literal
from urllib.parse import urlencode

import msgspec
from msgspec import UNSET, Struct, UnsetType
from starlette.responses import Response

from atomlike.errors import RequestError
from atomlike.server.admin import small_body
from atomlike.server.http.errors import ErrorInfo, ErrorResponse, error_body
from atomlike.server.http.request import RawRequest
from atomlike.server.http.responses import json_response
from atomlike.server.raw_json import read, split_fields
from atomlike.server.router.failures import CALL_FAILURES, RouterOverloaded
from atomlike.server.router.headers import headers_for_worker
from atomlike.server.router.worker_pool import RemoteWorker, WorkerPool


class WorkerAnswer(Struct, omit_defaults=True):
    """`status` is the worker's HTTP status, or 502 if it gave no answer. `traces` are paths on its host."""

    url: str
    role: str
    status: int
    error: str | None = None
    traces: list[str] = []


class BroadcastResponse(Struct, kw_only=True):
    """Unless every worker has succeeded, the HTTP status is an error, and `error` names the others."""

    status: Literal["ok", "partial", "failed"]
    success: bool  # SGLang's clients read this.
    error: ErrorInfo | UnsetType = UNSET
    workers: list[WorkerAnswer]
    traces: list[str] | UnsetType = UNSET


async def broadcast(pool: WorkerPool, request: RawRequest) -> Response:
    """POST the request to every worker, healthy or not, and report each one's answer."""
    body = small_body(request)
    answers = await asyncio.gather(*(_ask(pool, worker, request, body) for worker in pool.workers))
    traces = [path for answer in answers for path in answer.traces]
    response = BroadcastResponse(status="ok", success=True, workers=answers, traces=traces or UNSET)
    failed = [answer for answer in answers if answer.status != 200]
    if not failed:
        return json_response(response)
    response.success = False
    response.status = "failed" if len(failed) == len(answers) else "partial"
    status = failed[0].status if all(answer.status == failed[0].status for answer in answers) else 502
    causes = "; ".join(f"{answer.role} {answer.url}: {answer.error}" for answer in failed)
    request.log.refusal = f"{len(failed)} of {len(answers)} workers failed: {causes}"
    response.error = ErrorInfo(**error_body(RequestError(None, request.log.refusal, status))["error"])
    return json_response(response, status)


async def _ask(pool: WorkerPool, worker: RemoteWorker, request: RawRequest, body: bytes) -> WorkerAnswer:
    query = urlencode(request.query_params.multi_items())
    path = f"{request.path}?{query}" if query else request.path
    answer = WorkerAnswer(worker.url, worker.role, 502)
    try:
        async with pool.call(worker, path, headers_for_worker(request), body) as (reply, _):
            data = await reply.read()
        answer.status = reply.status
        if reply.status == 200:
            answer.traces = read(split_fields(data), "traces", list[str]) or []
        else:
            answer.error = msgspec.json.decode(data, type=ErrorResponse).error.message
    except (*CALL_FAILURES, RouterOverloaded) as error:
        answer.error = str(error) or "it has stalled"
    except (RequestError, msgspec.DecodeError):
        answer.error = None if answer.status == 200 else f"it answered {answer.status}"
    return answer
