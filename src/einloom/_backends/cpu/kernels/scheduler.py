"""The native code that runs a table of steps on any number of threads.

All tasks of a run are numbered in order, and each thread draws the next number from one counter. A task starts once
every task before its wave is done, and a thread waits for that before it draws. So nobody waits for a thread as
such, only for work that has begun, and a worker that is asleep or descheduled costs nothing but its absence.

A loop or a branch that depends on data has a gate, a flag that later steps may overwrite. A worker that came late
would read another value, and number its tasks differently. So only the caller reads gates. It leads: it announces
each stretch of the table between two gates with the number of its first task, and goes on once all of it is done. A
worker walks the latest stretch, and never needs those that it has missed.

Where there is nothing to share, in a job without workers or a stretch of single tasks, the caller skips the counters.

A loop with a gate may never end, so the leader also lets Python handle its signals, about once a second.

Once the frame's error record is set, each thread finishes its task and leaves. If other processes wait for the job,
the threads go on to its end instead, and skip all but the collectives.
"""

from __future__ import annotations

from collections.abc import Callable
from enum import IntEnum
from functools import partial

from einloom._backends.cpu.kernels.code import (
    I1,
    I8,
    I32,
    I64,
    PTR,
    Code,
    Index,
    Val,
    Variable,
    is_static,
    module_text,
    select,
)
from einloom._backends.cpu.target import Target

INTERRUPTED = -2  # in the error record

_NO_TICKET = -1
_NO_MORE_STRETCHES = -2
_SPINS_BEFORE_YIELDING = 2000
_IDLE_ROUNDS = 3500  # of waiting for a job before a worker goes to sleep: a millisecond or two


class TableEntry(IntEnum):
    """The words of a step. Without a function it is a loop over the `BODY` steps that follow, `TASKS` times."""

    FUNCTION = 0
    SLOTS = BODY = 1
    TASKS = 2  # where in the frame that count is
    WAITS = 3
    ALWAYS = 4  # runs even after an error, since other processes wait for it
    LED = 5  # a loop that has a gate, or one inside it
    GATE = 6  # where in the frame the address of its flag is, or 0
    WANTED = 7  # of that flag, for an iteration to start
    VOTE = 8  # where in the frame the four handles of the all-reduce are by which ranks agree on it, or 0
    WORDS = 9


class Job(IntEnum):
    """The words of a run. The counters have cache lines to themselves."""

    FRAME = 0
    TABLE = 1
    STEPS = 2
    SCRATCH = 3
    SCRATCH_BYTES = 4
    AWAITED = 5  # by other processes
    LED = 6  # whether any step is
    SIGNALS = 7  # the address of a `Signals`, in the main thread, or 0
    SHARED = 8  # with workers
    NEXT = 16
    DONE = 32
    STRETCH = 48  # a number that grows with each announcement, and is odd while the next three words change
    BEGIN = 49
    END = 50
    FIRST = 51
    WORDS = 64


class Signals(IntEnum):
    """The words through which the leader handles signals. The first five are the addresses of C functions."""

    TIME = 0
    TAKE_GIL = 1
    HANDLE = 2
    FETCH_ERROR = 3
    RELEASE_GIL = 4
    SECOND = 5  # in which they were last handled
    RAISED = 6  # the type, value and traceback of what a handler raised
    WORDS = 9


class Board(IntEnum):
    """The words through which a caller offers its job to the workers."""

    JOB = 0
    OFFERS = 1
    INSIDE = 16
    WORDS = 32


class _Cursor(IntEnum):
    TICKET = 0  # the task that this thread holds
    FIRST = 1  # the first task of the step that it is looking at
    WAVE = 2  # the first task of that step's wave


class _Words:
    def __init__(self, address: Val) -> None:
        self.address, self._code = address, address.code

    def _at(self, word: Index) -> Val:
        return self._code.offset(self.address, I64, word if isinstance(word, Val) else int(word))

    def get(self, word: Index, kind: str = I64) -> Val:
        return self._code.load(self._at(word), kind)

    def set(self, word: Index, value: Index) -> None:
        self._code.store(self._code.index(value), self._at(word))

    def observe(self, word: int) -> Val:
        return self._code.value(I64, 1, f"load atomic i64, {self._at(word)} seq_cst, align 8")

    def publish(self, word: int, value: Index) -> None:
        self._code.statement(f"store atomic {self._code.index(value)}, {self._at(word)} seq_cst, align 8")

    def release(self, word: int, value: Val) -> None:
        """Cheaper than `publish`. Whoever observes it also sees all that this thread wrote before."""
        self._code.statement(f"store atomic {value}, {self._at(word)} release, align 8")

    def add(self, word: int, amount: int) -> Val:
        return self._code.value(I64, 1, f"atomicrmw add {self._at(word)}, i64 {amount} seq_cst")


def _entry_at(job: _Words, step: Val) -> _Words:
    return _Words(step.code.offset(job.get(Job.TABLE, PTR), I64, step * int(TableEntry.WORDS)))


def _goes_on(job: _Words) -> Val:
    goes_on: Val = _Words(job.get(Job.FRAME, PTR)).observe(0).equals(0) | job.get(Job.AWAITED).differs(0)
    return goes_on


def _wait_while(code: Code, condition: Callable[[Val], Val]) -> None:
    """Spin, then let other threads have the core. `condition` is given the number of rounds so far."""
    rounds = Variable(code.index(0))
    for _ in code.repeat_while(lambda: condition(rounds.get())):
        for spinning in code.branches(rounds.get() < _SPINS_BEFORE_YIELDING):
            if not spinning:
                code.call("SwitchToThread" if code.target.is_windows else "sched_yield", I32, 1, [])
            elif code.target.architecture == "x86_64":
                code.run("llvm.x86.sse2.pause", [])
            elif code.target.architecture == "aarch64":
                code.run("llvm.aarch64.isb", [code.constant(15, I32)])
        rounds.set(rounds.get() + 1)


def _walk(target: Target, alone: bool) -> Code:
    """`walk(job, cursor, begin, end, scratch)`: do this thread's share of some steps, or `alone` all of them."""
    code = Code(target, "walk_alone" if alone else "walk", [PTR, PTR, I64, I64, PTR])
    job, cursor, (begin, end, scratch) = _Words(code.parameters[0]), _Words(code.parameters[1]), code.parameters[2:]
    frame, step, left = _Words(job.get(Job.FRAME, PTR)), Variable(begin), Variable(code.index(0))
    for _ in code.repeat_while(lambda: step.get() < end):
        entry = _entry_at(job, step.get())
        count, following = frame.get(entry.get(TableEntry.TASKS)), step.get() + 1
        step.set(following)
        for looping in code.branches(entry.get(TableEntry.FUNCTION).equals(0)):
            if looping:
                step.set(following + entry.get(TableEntry.BODY))
                left.set(count)
                for _ in code.repeat_while(lambda: (left.get() > 0) & _goes_on(job)):
                    left.set(left.get() - 1)
                    code.run(code.name, [job.address, cursor.address, following, step.get(), scratch], declare=False)
            elif alone:
                for task in code.range(0, count):
                    _do_task(code, frame, entry, task, count, scratch)
            else:
                _take_tasks(code, job, cursor, frame, entry, count, scratch)
    return code


def _do_task(code: Code, frame: _Words, entry: _Words, task: Index, tasks: Val, scratch: Val) -> None:
    for _ in code.when(frame.observe(0).equals(0) | entry.get(TableEntry.ALWAYS).differs(0)):
        arguments = [frame.address, entry.get(TableEntry.SLOTS, PTR), code.index(task), tasks, scratch]
        code.run(entry.get(TableEntry.FUNCTION, PTR), arguments)


def _take_tasks(
    code: Code, job: _Words, cursor: _Words, frame: _Words, entry: _Words, tasks: Val, scratch: Val
) -> None:
    first = cursor.get(_Cursor.FIRST)
    for _ in code.when(entry.get(TableEntry.WAITS).differs(0)):
        cursor.set(_Cursor.WAVE, first)

    def has_tasks() -> Val:
        ticket = cursor.get(_Cursor.TICKET)
        left: Val = select(ticket < 0, job.observe(Job.NEXT), ticket) < first + tasks
        return left

    for _ in code.repeat_while(lambda: has_tasks() & _goes_on(job)):
        _wait_while(code, lambda _: (job.observe(Job.DONE) < cursor.get(_Cursor.WAVE)) & _goes_on(job))
        for _ in code.when((cursor.get(_Cursor.TICKET) < 0) & has_tasks()):
            cursor.set(_Cursor.TICKET, job.add(Job.NEXT, 1))  # of a later step, if another thread was quicker
        task = cursor.get(_Cursor.TICKET) - first
        for _ in code.when((task >= 0) & (task < tasks)):
            _do_task(code, frame, entry, task, tasks, scratch)
            job.add(Job.DONE, 1)
            cursor.set(_Cursor.TICKET, _NO_TICKET)
    cursor.set(_Cursor.FIRST, first + tasks)


def _lead(target: Target) -> Code:
    """Like `walk`, for steps among which some are led. All earlier tasks are done on entering and on leaving."""
    code = Code(target, "lead", [PTR, PTR, I64, I64, PTR])
    job, cursor, (begin, end, scratch) = _Words(code.parameters[0]), _Words(code.parameters[1]), code.parameters[2:]
    frame, step, left = _Words(job.get(Job.FRAME, PTR)), Variable(begin), Variable(code.index(0))
    for _ in code.repeat_while(lambda: (step.get() < end) & _goes_on(job)):
        start = step.get()
        entry = _entry_at(job, start)
        for led in code.branches(entry.get(TableEntry.LED).differs(0)):
            if led:
                step.set(start + 1 + entry.get(TableEntry.BODY))
                left.set(frame.get(entry.get(TableEntry.TASKS)))
                for _ in code.repeat_while(partial(_starts_iteration, code, job, entry, left)):
                    left.set(left.get() - 1)
                    code.run("lead", [job.address, cursor.address, start + 1, step.get(), scratch], declare=False)
            else:
                step.set(_lead_stretch(code, job, cursor, start, end, scratch))
    return code


def _lead_stretch(code: Code, job: _Words, cursor: _Words, start: Val, end: Val, scratch: Val) -> Val:
    """Do the steps before the next that is led, and return where that is."""
    frame, step, stop = _Words(job.get(Job.FRAME, PTR)), Variable(start), Variable(end)
    divisible = Variable(code.constant(0, I1))
    for _ in code.repeat_while(lambda: step.get() < stop.get()):
        entry = _entry_at(job, step.get())
        stop.set(select(entry.get(TableEntry.LED).differs(0), step.get(), end))
        is_kernel = entry.get(TableEntry.FUNCTION).differs(0)
        divisible.set(divisible.get() | (is_kernel & (frame.get(entry.get(TableEntry.TASKS)) > 1)))
        step.set(step.get() + 1)
    stretch = [job.address, cursor.address, start, stop.get(), scratch]
    for shared in code.branches(divisible.get() & job.get(Job.SHARED).differs(0)):
        if shared:
            _announce(job, start, stop.get(), cursor.get(_Cursor.FIRST))
            code.run("walk", stretch, declare=False)
            _wait_while(code, lambda _: (job.observe(Job.DONE) < cursor.get(_Cursor.FIRST)) & _goes_on(job))
        else:
            code.run("walk_alone", stretch, declare=False)
    return stop.get()


def _announce(job: _Words, begin: Val, end: Val, first: Val) -> None:
    number = job.get(Job.STRETCH)
    words = (Job.STRETCH, number + 1), (Job.BEGIN, begin), (Job.END, end), (Job.FIRST, first), (Job.STRETCH, number + 2)
    for word, value in words:
        job.release(word, value)


def _starts_iteration(code: Code, job: _Words, entry: _Words, left: Variable) -> Val:
    starts = Variable((left.get() > 0) & _goes_on(job))
    for _ in code.when(starts.get() & entry.get(TableEntry.GATE).differs(0)):
        _handle_signals(code, job)
        starts.set(_gate_is_open(code, _Words(job.get(Job.FRAME, PTR)), entry))
    return starts.get()


def _handle_signals(code: Code, job: _Words) -> None:
    frame, signals = _Words(job.get(Job.FRAME, PTR)), _Words(job.get(Job.SIGNALS, PTR))

    def result_of(function: Signals, kind: str, arguments: str = "") -> Val:
        return code.value(kind, 1, f"call {kind} {signals.get(function, PTR).name}({arguments})")

    for _ in code.when(job.get(Job.SIGNALS).differs(0) & frame.observe(0).equals(0)):
        now = result_of(Signals.TIME, I64, "ptr null")
        for _ in code.when(now.differs(signals.get(Signals.SECOND))):
            signals.set(Signals.SECOND, now)
            state = result_of(Signals.TAKE_GIL, I32)
            for _ in code.when(result_of(Signals.HANDLE, I32).differs(0)):
                places = [code.offset(signals.address, I64, Signals.RAISED + i) for i in range(3)]
                code.run(signals.get(Signals.FETCH_ERROR, PTR), places)
                frame.publish(0, INTERRUPTED)
            code.run(signals.get(Signals.RELEASE_GIL, PTR), [state])


def _gate_is_open(code: Code, frame: _Words, entry: _Words) -> Val:
    """After a failure the flag means nothing, so every gate is shut, on all ranks at once."""
    own, counts = (_Words(code.allocate("[2 x i64]")) for _ in range(2))
    flag = code.load(frame.get(entry.get(TableEntry.GATE), PTR), I8)
    for words in (own, counts):
        words.set(0, select(flag.differs(0), 1, 0))
        words.set(1, select(frame.observe(0).differs(0), 1, 0))
    vote = entry.get(TableEntry.VOTE)
    for _ in code.when(vote.differs(0)):
        handles = [frame.get(vote + i) for i in (1, 2, 3)]
        code.run(frame.get(vote, PTR), [own.address, counts.address, code.index(2), *handles])
    is_open: Val = select(counts.get(0) > 0, 1, 0).equals(entry.get(TableEntry.WANTED)) & counts.get(1).equals(0)
    return is_open


def _follow(code: Code, job: _Words, cursor: _Words, scratch: Val) -> None:
    """A ticket that is held for a later stretch keeps the leader from passing it, so this thread will find it."""
    seen = Variable(code.index(0))
    for _ in code.repeat_while(lambda: seen.get().differs(_NO_MORE_STRETCHES)):
        _wait_while(code, lambda _: job.observe(Job.STRETCH).equals(seen.get()))
        number = job.observe(Job.STRETCH)
        begin, end, first = map(job.observe, (Job.BEGIN, Job.END, Job.FIRST))
        seen.set(number)
        for _ in code.when((number > 0) & (number & 1).equals(0) & job.observe(Job.STRETCH).equals(number)):
            cursor.set(_Cursor.FIRST, first)
            cursor.set(_Cursor.WAVE, first)
            code.run("walk", [job.address, cursor.address, begin, end, scratch], declare=False)


def _take_part(code: Code, job: _Words, thread: Index) -> Val:
    """Work until no task is left to take. To the caller, which is thread 0, it returns how many the job has."""
    cursor = _Words(code.allocate(f"[{len(_Cursor)} x i64]"))
    cursor.set(_Cursor.TICKET, _NO_TICKET)
    cursor.set(_Cursor.FIRST, 0)
    cursor.set(_Cursor.WAVE, 0)
    scratch = code.offset(job.get(Job.SCRATCH, PTR), "i8", job.get(Job.SCRATCH_BYTES) * thread)
    whole_table = [job.address, cursor.address, code.index(0), job.get(Job.STEPS), scratch]
    for led in code.branches(job.get(Job.LED).differs(0) | job.get(Job.SHARED).equals(0)):
        if not led:
            code.run("walk", whole_table, declare=False)
        elif is_static(thread, 0):
            code.run("lead", whole_table, declare=False)
            job.publish(Job.STRETCH, _NO_MORE_STRETCHES)
        else:
            _follow(code, job, cursor, scratch)
    return cursor.get(_Cursor.FIRST)


def _run(target: Target) -> Code:
    """`run(job, board)`: do the job, with the workers of `board` unless that is null."""
    code = Code(target, "run", [PTR, PTR])
    job, board = map(_Words, code.parameters)
    shared = board.address.convert("ptrtoint", I64).differs(0)
    job.set(Job.NEXT, 0)
    job.set(Job.DONE, 0)
    job.set(Job.STRETCH, 0)
    job.set(Job.SHARED, select(shared, 1, 0))
    for _ in code.when(shared):
        board.publish(Board.JOB, job.address.convert("ptrtoint", I64))
        board.add(Board.OFFERS, 1)
    tasks = _take_part(code, job, 0)
    for _ in code.when(shared):
        _wait_while(code, lambda _: (job.observe(Job.DONE) < tasks) & _goes_on(job))
        board.publish(Board.JOB, 0)
        _wait_while(code, lambda _: board.observe(Board.INSIDE).differs(0))
    return code


def _serve(target: Target) -> Code:
    """`serve(board, thread)`: help with each job that is offered, and return when none has come for a while."""
    code = Code(target, "serve", [PTR, I64])
    board, seen = _Words(code.parameters[0]), Variable(code.index(-1))
    for _ in code.repeat_while(lambda: board.observe(Board.OFFERS).differs(seen.get())):
        seen.set(board.observe(Board.OFFERS))
        # Announced before looking, so that the caller cannot leave and free a job that this thread has seen.
        board.add(Board.INSIDE, 1)
        job = board.observe(Board.JOB)
        for _ in code.when(job.differs(0)):
            _take_part(code, _Words(job.convert("inttoptr", PTR)), code.parameters[1])
        board.add(Board.INSIDE, -1)
        _wait_while(code, lambda rounds: board.observe(Board.OFFERS).equals(seen.get()) & (rounds < _IDLE_ROUNDS))
    return code


def scheduler_text(target: Target) -> str:
    return module_text([_walk(target, False), _walk(target, True), _lead(target), _run(target), _serve(target)])
