"""The persistent kernel: each workgroup runs its own queue of tasks, from the first to the last.

A task waits for counters in device memory, runs one tile, and then adds one to the counters that other tasks
wait for. Counters are never reset, so a step needs no memset beside its one launch. Instead, each workgroup
counts the launches that it has finished, and in launch n a wait ends when the counter reaches n times its
target (modulo 2**32).
"""

import triton
import triton.language as tl

from atomlike.mono.gpu.target import WAVES

# A task is TASK_WORDS int32s. Its first wait and signal are among them, which saves two trips to memory.
# The others are in `links`: (counter, target) pairs from WAITS up to SIGNALS, then counters up to END.
VARIANT, ARGUMENTS, FIRST_ROW, COUNTER, TARGET, SIGNAL, WAITS, SIGNALS, END, TILE = map(
    tl.constexpr, range(10)
)
TASK_WORDS = tl.constexpr(12)
NONE = tl.constexpr(-1)  # in COUNTER or SIGNAL
HAS_POLL = tl.constexpr(hasattr(tl, "atomic_poll"))  # older Tritons have neither it nor a portable clock

_THREADS = tl.constexpr(64 * WAVES)
# Thread 0 is the one that signals, so its wave writes the L2 back and waits until that is done.
_WRITE_BACK = tl.constexpr("""
    v_cmp_eq_u32 vcc, 0, $1
    s_cbranch_vccz .Lwritten_back_${:uid}
    buffer_wbl2 sc1
    s_waitcnt vmcnt(0)
.Lwritten_back_${:uid}:
""")


@triton.jit
def _finish_stores(XCDS: tl.constexpr):
    """Wait until this wave's stores have reached the L2, where another wave's write-back will find them."""
    if XCDS > 1:
        thread = tl.arange(0, _THREADS)
        tl.inline_asm_elementwise("s_waitcnt vmcnt(0)", "=v,v,~{memory}", [thread], tl.int32, False, 1)


@triton.jit
def _release(counter, XCDS: tl.constexpr):
    """Add one to a counter, once all that this workgroup has written can be read by any other."""
    if XCDS > 1:  # some Tritons compile a release wrongly for these cards; see fences.py
        thread = tl.arange(0, _THREADS)
        tl.inline_asm_elementwise(_WRITE_BACK, "=v,v,~{vcc},~{memory}", [thread], tl.int32, False, 1)
        tl.atomic_add(counter, 1, sem="relaxed", scope="gpu")
    else:
        tl.atomic_add(counter, 1, sem="release", scope="gpu")


@triton.jit
def _poll(counter, expected, timeout_ns):
    if HAS_POLL:
        reached = tl.atomic_poll(counter, expected, sem="acquire", scope="gpu", timeout_ns=timeout_ns)
    else:
        # Relaxed, because an acquire invalidates the cache under every workgroup that is still streaming.
        while (tl.atomic_add(counter, 0, sem="relaxed", scope="gpu") != expected) & (timeout_ns > 0):
            timeout_ns -= 1000  # about one round trip to memory
        reached = tl.atomic_add(counter, 0, sem="acquire", scope="gpu") == expected
    return reached


@triton.jit
def wait(task, links, counters, launch, timeout_ns):
    """Whether the task's inputs came in time. If so, every thread of the workgroup can now read them."""
    counter, target = tl.load(task + COUNTER), tl.load(task + TARGET)
    link, end = tl.load(task + WAITS), tl.load(task + SIGNALS)
    ready = counter == NONE
    if counter != NONE:
        ready = _poll(counters + counter, launch * target, timeout_ns)
        while ready & (link < end):
            ready = _poll(counters + tl.load(links + link), launch * tl.load(links + link + 1), timeout_ns)
            link += 2
        tl.debug_barrier()  # one thread has acquired for all
    return ready


@triton.jit(do_not_specialize=["num_tokens", "timeout_ns"])
def mono(
    at, queues, tasks, links, arguments, counters, launches, timeout_flag, num_tokens, timeout_ns,
    DISPATCH: tl.constexpr, XCDS: tl.constexpr,
):  # fmt: skip
    """Workgroup w runs tasks `queues[w, 0]` up to `queues[w, 1]`. `at` is None, as in any `Launch`.

    A workgroup that has waited for `timeout_ns` sets `timeout_flag` and exits, and so in turn do those
    that wait for it. No tile ever runs without its inputs. While the flag is set, a launch touches nothing.
    """
    workgroup = tl.program_id(0)
    index, end = tl.load(queues + 2 * workgroup), tl.load(queues + 2 * workgroup + 1)
    launch = tl.load(launches + workgroup) + 1
    ok = tl.atomic_add(timeout_flag, 0, sem="relaxed", scope="gpu") == 0  # all threads get the same value
    # LICM is off because it would hoist every branch's addresses, which would all hold registers at once.
    while tl.condition(ok & (index < end), disable_licm=True):
        task = tasks + index * TASK_WORDS
        signal, first, last = tl.load(task + SIGNAL), tl.load(task + SIGNALS), tl.load(task + END)
        words = arguments + tl.load(task + ARGUMENTS)
        ok = DISPATCH(task, words, num_tokens, links, counters, launch, timeout_ns)
        _finish_stores(XCDS)
        tl.debug_barrier()  # one thread signals for all, and the next task may read what this one wrote
        if ok & (signal != NONE):
            # A release is a fence before its atomic, so one release also covers the other counters.
            _release(counters + signal, XCDS)
            for link in range(first, last):
                tl.atomic_add(counters + tl.load(links + link), 1, sem="relaxed", scope="gpu")
        index += 1
    tl.debug_barrier()
    if ok:
        tl.store(launches + workgroup, launch)
    else:
        tl.atomic_xchg(timeout_flag, 1, sem="relaxed", scope="gpu")
