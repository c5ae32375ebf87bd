"""The native half of the thread team.

The caller runs a plan's launches in order. For each it deals the tasks into one range a thread;
a thread claims from its own range first, which keeps its data in its cache from layer to layer,
and then from the others'. Nobody waits for a particular thread, so one that is asleep or has
lost its core costs nothing.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from recaffe.codegen.builder import INT, Builder, Operand, Value, Variable

# The team's shared words, by index. Those written by different threads are 128 bytes apart.
SPACING = 16
THREADS, YIELD, SCRATCH, SCRATCH_BYTES = range(4)
EPOCH, JOB, RUNNING = range(SPACING, SPACING + 3)
DONE = 2 * SPACING
# One for each thread: the end of its range in the high half, and its next task in the low.
RANGES = 3 * SPACING
# A worker's own words: the team that it serves, or 0, and the range that it claims from first.
TEAM, PLACE = range(2)

_SPINS_A_YIELD = 256
# Some milliseconds: enough to outlast the Python between two passes.
_SPINS_BEFORE_SLEEP = 1 << 16
_FLUSH_TO_ZERO = 0x8000


def _read(k: Builder, team: Value, index: Operand) -> Value:
    return k.emit(INT, f"load atomic i64, {k.pointer(team, index * 8)} acquire, align 8")


def _publish(k: Builder, team: Value, index: Operand, value: Operand) -> None:
    k.statement(f"store atomic {k.integer(value)}, {k.pointer(team, index * 8)} release, align 8")


def _fetch_add(k: Builder, team: Value, index: Operand, value: Operand) -> Value:
    return k.emit(INT, f"atomicrmw add {k.pointer(team, index * 8)}, {k.integer(value)} acq_rel")


def _relax(k: Builder, team: Value, spins: Variable) -> None:
    spins.add(1)
    if k.target.is_x86:
        k.intrinsic("x86.sse2.pause", "void")
    with k.when((spins.get() % _SPINS_A_YIELD).equals(0)):
        k.call(team + YIELD * 8)


@contextmanager
def _without_denormals(k: Builder) -> Iterator[None]:
    """Decaying momentum ends up denormal, which costs x86 a hundred cycles an operation."""
    if not k.target.is_x86:
        yield
        return
    state = k.stack(8)
    k.intrinsic("x86.sse.stmxcsr", "void", k.pointer(state))
    k.store(k.load("i32", state) | _FLUSH_TO_ZERO, state, 4)
    k.intrinsic("x86.sse.ldmxcsr", "void", k.pointer(state, 4))
    yield
    k.intrinsic("x86.sse.ldmxcsr", "void", k.pointer(state))


def _work(k: Builder, team: Value, threads: Value, place: Value, worker: Value) -> None:
    """Run tasks until no range has any left. `worker` numbers this thread's scratch."""
    finished = Variable(k.integer(0))
    with k.loop(0, threads) as distance:
        index = ((place + distance) % threads) * SPACING + RANGES
        state = _read(k, team, index)
        more = Variable((state & 0xFFFFFFFF) < (state >> 32))
        with k.when(more.get()), k.repeat_while(more):
            claim = _fetch_add(k, team, index, 1)
            task = claim & 0xFFFFFFFF
            # A claim that holds keeps its launch open, so only now may the job be read.
            with k.when(task < (claim >> 32)):
                scratch = k.word(team, SCRATCH) + worker * k.word(team, SCRATCH_BYTES)
                k.call(k.word(team, JOB), task, scratch)
                finished.add(1)
            more.set(task + 1 < (claim >> 32))
    with k.when(finished.get() > 0):
        _fetch_add(k, team, DONE, finished.get())


def lead(k: Builder) -> None:
    """The caller's loop over `launches`, which are pairs of a block and a number of tasks."""
    team, launches, count = k.parameters(3)
    with _without_denormals(k), k.loop(0, count) as number:
        block, tasks = k.word(launches, number * 2), k.word(launches, number * 2 + 1)
        for alone in k.either(tasks.equals(1)):
            if alone:
                k.call(block, 0, k.word(team, SCRATCH))
                continue
            # Workers come and go between launches, as other callers do.
            threads = _read(k, team, THREADS)
            k.set_word(team, JOB, block)
            _publish(k, team, DONE, 0)
            with k.loop(0, threads) as thread:
                first, end = tasks * thread // threads, tasks * (thread + 1) // threads
                _publish(k, team, thread * SPACING + RANGES, (end << 32) | first)
            _publish(k, team, EPOCH, _read(k, team, EPOCH) + 1)
            _work(k, team, threads, k.integer(0), k.integer(0))
            waiting, spins = Variable(k.constant("i1", 1)), Variable(k.integer(0))
            with k.repeat_while(waiting):
                waiting.set(_read(k, team, DONE) < tasks)
                with k.when(waiting.get()):
                    _relax(k, team, spins)


def follow(k: Builder) -> None:
    """A worker's loop. It returns when it has no team, or has had nothing to do for a while."""
    own, worker, _ = k.parameters(3)
    served, seen, spins = (Variable(k.integer(0)) for _ in range(3))
    awake = Variable(k.constant("i1", 1))
    with _without_denormals(k), k.repeat_while(awake):
        team = _read(k, own, TEAM)
        awake.set(team.differs(0))
        with k.when(awake.get()):
            epoch = _read(k, team, EPOCH)
            for is_new in k.either(epoch.differs(seen.get()) | team.differs(served.get())):
                if is_new:
                    served.set(team)
                    seen.set(epoch)
                    spins.set(0)
                    _work(k, team, _read(k, team, THREADS), _read(k, own, PLACE), worker)
                else:
                    _relax(k, team, spins)
            # Nobody would wake us in the middle of a plan, however long a serial launch takes.
            awake.set((spins.get() < _SPINS_BEFORE_SLEEP) | _read(k, team, RUNNING).differs(0))
