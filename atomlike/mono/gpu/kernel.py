"""The persistent kernel: each workgroup walks its own queue of tasks, from the first to the last.

Counters are never reset. A workgroup counts the launches that it has finished, and in launch n a counter
is due at n times its target (modulo 2**32), so a step is one launch and nothing else.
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
def _poll(counter, due, patience):
    if HAS_POLL:
        reached = tl.atomic_poll(counter, due, sem="acquire", scope="gpu", timeout_ns=patience)
    else:
        # Relaxed, because an acquire invalidates the cache under every workgroup that is still streaming.
        while (tl.atomic_add(counter, 0, sem="relaxed", scope="gpu") != due) & (patience > 0):
            patience -= 1000  # about one round trip to memory
        reached = tl.atomic_add(counter, 0, sem="acquire", scope="gpu") == due
    return reached


@triton.jit
def wait(task, links, counters, launch, patience):
    """Whether the task's inputs came in time. If so, every thread of the workgroup can now read them."""
    counter, target = tl.load(task + COUNTER), tl.load(task + TARGET)
    link, end = tl.load(task + WAITS), tl.load(task + SIGNALS)
    ready = counter == NONE
    if counter != NONE:
        ready = _poll(counters + counter, launch * target, patience)
        while ready & (link < end):
            ready = _poll(counters + tl.load(links + link), launch * tl.load(links + link + 1), patience)
            link += 2
        tl.debug_barrier()  # one thread has acquired for all
    return ready


@triton.jit(do_not_specialize=["rows", "patience"])
def mono(
    at, queues, tasks, links, arguments, counters, launches, timeout_flag, rows, patience,
    DISPATCH: tl.constexpr, XCDS: tl.constexpr,
):  # fmt: skip
    """Workgroup w runs tasks `queues[w, 0]` up to `queues[w, 1]`. `at` is None, as in any `Launch`.

    A workgroup that has waited `patience` nanoseconds sets `timeout_flag` and exits, and so in turn do those
    that wait for it. No tile ever runs without its inputs. While the flag is set, a launch touches nothing.
    """
    workgroup = tl.program_id(0)
    index, end = tl.load(queues + 2 * workgroup), tl.load(queues + 2 * workgroup + 1)
    launch = tl.load(launches + workgroup) + 1
    healthy = tl.atomic_add(timeout_flag, 0, sem="relaxed", scope="gpu") == 0  # one answer for all threads
    # Hoisted out of this loop, the addresses of every branch would all hold registers at once.
    while tl.condition(healthy & (index < end), disable_licm=True):
        task = tasks + index * TASK_WORDS
        signal, first, last = tl.load(task + SIGNAL), tl.load(task + SIGNALS), tl.load(task + END)
        words = arguments + tl.load(task + ARGUMENTS)
        healthy = DISPATCH(task, words, rows, links, counters, launch, patience)
        _finish_stores(XCDS)
        tl.debug_barrier()  # one thread signals for all, and the next task may read what this one wrote
        if healthy & (signal != NONE):
            # A release is a fence before its atomic, so the first serves the others too.
            _release(counters + signal, XCDS)
            for link in range(first, last):
                tl.atomic_add(counters + tl.load(links + link), 1, sem="relaxed", scope="gpu")
        index += 1
    tl.debug_barrier()
    if healthy:
        tl.store(launches + workgroup, launch)
    else:
        tl.atomic_xchg(timeout_flag, 1, sem="relaxed", scope="gpu")
