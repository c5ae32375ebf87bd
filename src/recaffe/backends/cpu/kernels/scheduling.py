"""The native half of the thread team.

The caller announces a plan's launches in order, and every task has a number that is never used
again. Each thread claims the tasks of its own range first, which keeps its data in its cache from
layer to layer, and then the others' leftovers. Nobody waits for a particular thread, so one that is
asleep or has lost its core costs little.

No cache line is written by two threads in a launch, unless one comes to help another.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from recaffe.codegen.builder import INT, Builder, Operand, Value, Variable

# The team's shared words, by index. Those written by different threads are 128 bytes apart.
SPACING = 16
THREADS, YIELD, SCRATCH, SCRATCH_BYTES = range(4)
# The announcement, as in `_Job`. END is 0 while the others change.
END, TASKS, RANGE_COUNT, BLOCK, RUNNING = range(SPACING, SPACING + 5)
# Two for each range: the number after the last task claimed from it, and how many have finished.
RANGES = 2 * SPACING
FINISHED = RANGES + SPACING // 2
# A worker's own words: the team that it serves, or 0, and the range that it claims from first.
TEAM, PLACE = range(2)

# With a task each, a thread that has not begun is more often a moment late than absent.
_SPINS_BEFORE_HELPING = 128
_SPINS_A_YIELD = 256
# Some milliseconds: enough to outlast the Python between two passes.
_SPINS_BEFORE_SLEEP = 1 << 16
_FLUSH_TO_ZERO = 0x8000


class _Job(NamedTuple):
    """A launch: its tasks are the numbers just before `end`, dealt evenly into `ranges`."""

    end: Value
    tasks: Value
    ranges: Value
    block: Value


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
    elif k.target.triple.startswith(("aarch64", "arm64")):
        # Most Arm cores ignore `yield`.
        k.intrinsic("aarch64.isb", "void", k.constant("i32", 15))
    with k.when((spins.get() % _SPINS_A_YIELD).equals(0)):
        k.call(team + YIELD * 8)


@contextmanager
def _without_denormals(k: Builder) -> Iterator[None]:
    """Flush denormal numbers to zero while the body runs.

    Decaying momentum ends up denormal, which costs x86 a hundred cycles an operation.
    """
    if not k.target.is_x86:
        yield
        return
    state = k.stack(8)
    k.intrinsic("x86.sse.stmxcsr", "void", k.pointer(state))
    k.store(k.load("i32", state) | _FLUSH_TO_ZERO, state, 4)
    k.intrinsic("x86.sse.ldmxcsr", "void", k.pointer(state, 4))
    yield
    k.intrinsic("x86.sse.ldmxcsr", "void", k.pointer(state))


def _work(k: Builder, team: Value, job: _Job, place: Value, worker: Value, helps: Value) -> None:
    """Run what is left of one range, and if it `helps`, of all. `worker` numbers the scratch."""
    first = job.end - job.tasks
    with k.loop(0, k.select(helps, job.ranges, 1)) as distance:
        number, finished = (place + distance) % job.ranges, Variable(k.integer(0))
        low, high = (first + job.tasks * (number + n) // job.ranges for n in (0, 1))
        word = k.pointer(team, (number * SPACING + RANGES) * 8)
        seen = Variable(_read(k, team, number * SPACING + RANGES))
        more = Variable(k.max(seen.get(), low) < high)
        with k.when(more.get()), k.repeat_while(more):
            expected, task = seen.get(), k.max(seen.get(), low)
            swap = k.emit("{i64, i1}", f"cmpxchg {word}, {expected}, {task + 1} acq_rel acquire")
            seen.set(k.emit(INT, f"extractvalue {swap}, 0"))
            # No claim on a launch that has ended can hold, and one that holds keeps it open.
            with k.when(seen.get().equals(expected)):
                scratch = k.word(team, SCRATCH) + worker * k.word(team, SCRATCH_BYTES)
                k.call(job.block, task - first, scratch)
                finished.add(1)
                seen.set(task + 1)
            more.set(seen.get() < high)
        with k.when(finished.get() > 0):
            _fetch_add(k, team, number * SPACING + FINISHED, finished.get())


def _finished(k: Builder, team: Value, ranges: Value) -> Value:
    total = Variable(k.integer(0))
    with k.loop(0, ranges) as number:
        total.add(_read(k, team, number * SPACING + FINISHED))
    return total.get()


def _turn(k: Builder, team: Value, job: _Job, place: Value, worker: Value, spins: Variable) -> None:
    """One turn of a thread's loop, `spins` turns after it saw the job."""
    is_late = spins.get().equals(_SPINS_BEFORE_HELPING)
    with k.when(spins.get().equals(0) | is_late):
        _work(k, team, job, place, worker, is_late | (job.tasks > job.ranges))


def lead(k: Builder) -> None:
    """The caller's loop over `launches`, which are pairs of a block and a number of tasks."""
    team, launches, count = k.parameters(3)
    end, zero = Variable(_read(k, team, END)), k.integer(0)
    with _without_denormals(k), k.loop(0, count) as number:
        block, tasks = k.word(launches, number * 2), k.word(launches, number * 2 + 1)
        # Workers come and go between launches, as other callers do.
        threads = _read(k, team, THREADS)
        for alone in k.either((tasks <= 1) | threads.equals(1)):
            if alone:
                with k.loop(0, tasks) as task:
                    k.call(block, task, k.word(team, SCRATCH))
                continue
            end.add(tasks)
            awaited = _finished(k, team, threads) + tasks
            job = _Job(end.get(), tasks, threads, block)
            _publish(k, team, END, 0)
            for index, value in zip((TASKS, RANGE_COUNT, BLOCK), job[1:], strict=True):
                _publish(k, team, index, value)
            _publish(k, team, END, job.end)
            waiting, spins = Variable(k.constant("i1", 1)), Variable(zero)
            with k.repeat_while(waiting):
                _turn(k, team, job, zero, zero, spins)
                waiting.set(_finished(k, team, threads) < awaited)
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
            job = _Job(*(_read(k, team, index) for index in (END, TASKS, RANGE_COUNT, BLOCK)))
            is_whole = job.end.differs(0) & _read(k, team, END).equals(job.end)
            with k.when(is_whole):
                with k.when(job.end.differs(seen.get()) | team.differs(served.get())):
                    served.set(team)
                    seen.set(job.end)
                    spins.set(0)
                _turn(k, team, job, _read(k, own, PLACE), worker, spins)
            _relax(k, team, spins)
            # Nobody would wake us in the middle of a plan, however long a serial launch takes.
            awake.set((spins.get() < _SPINS_BEFORE_SLEEP) | _read(k, team, RUNNING).differs(0))


def assign(k: Builder) -> None:
    """Tell a worker its team. A store from Python could overtake those that set the team up."""
    own, team, place = k.parameters(3)
    _publish(k, own, PLACE, place)
    _publish(k, own, TEAM, team)
