"""The native code that runs a table of steps on any number of threads.

All tasks of a run are numbered in order, and each thread draws the next number from one counter. A task starts once
every task before its wave is done, and a thread waits for that before it draws. So nobody waits for a thread as
such, only for work that has begun, and a worker that is asleep or descheduled costs nothing but its absence.

Once the frame's error record is set, each thread finishes its task and leaves. If other processes wait for the job,
the threads go on to its end instead, and skip all but the collectives.
"""

from __future__ import annotations

from collections.abc import Callable
from enum import IntEnum

from einloom._backends.cpu.kernels.code import I32, I64, PTR, Code, Index, Val, Variable, module_text, select
from einloom._backends.cpu.target import Target

_NO_TICKET = -1
_SPINS_BEFORE_YIELDING = 2000
_IDLE_ROUNDS = 3500  # of waiting for a job before a worker goes to sleep: a millisecond or two


class TableEntry(IntEnum):
    """The words of a step. Without a function it is a loop over the `BODY` steps that follow, `TASKS` times."""

    FUNCTION = 0
    SLOTS = BODY = 1
    TASKS = 2  # where in the frame that count is
    WAITS = 3
    ALWAYS = 4  # runs even after an error, since other processes wait for it
    WORDS = 5


class Job(IntEnum):
    """The words of a run. The counters have cache lines to themselves."""

    FRAME = 0
    TABLE = 1
    STEPS = 2
    SCRATCH = 3
    SCRATCH_BYTES = 4
    AWAITED = 5  # by other processes
    NEXT = 16
    DONE = 32
    WORDS = 48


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

    def add(self, word: int, amount: int) -> Val:
        return self._code.value(I64, 1, f"atomicrmw add {self._at(word)}, i64 {amount} seq_cst")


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


def _walk(target: Target) -> Code:
    code = Code(target, "walk", [PTR, PTR, I64, I64, PTR])
    job, cursor, (begin, end, scratch) = _Words(code.parameters[0]), _Words(code.parameters[1]), code.parameters[2:]
    frame, step, left = _Words(job.get(Job.FRAME, PTR)), Variable(begin), Variable(code.index(0))
    for _ in code.repeat_while(lambda: step.get() < end):
        entry = _Words(code.offset(job.get(Job.TABLE, PTR), I64, step.get() * int(TableEntry.WORDS)))
        count, following = frame.get(entry.get(TableEntry.TASKS)), step.get() + 1
        step.set(following)
        for looping in code.branches(entry.get(TableEntry.FUNCTION).equals(0)):
            if looping:
                step.set(following + entry.get(TableEntry.BODY))
                left.set(count)
                for _ in code.repeat_while(lambda: (left.get() > 0) & _goes_on(job)):
                    left.set(left.get() - 1)
                    code.run("walk", [job.address, cursor.address, following, step.get(), scratch], declare=False)
            else:
                _take_tasks(code, job, cursor, frame, entry, count, scratch)
    return code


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
            for _ in code.when(frame.observe(0).equals(0) | entry.get(TableEntry.ALWAYS).differs(0)):
                arguments = [frame.address, entry.get(TableEntry.SLOTS, PTR), task, tasks, scratch]
                code.run(entry.get(TableEntry.FUNCTION, PTR), arguments)
            job.add(Job.DONE, 1)
            cursor.set(_Cursor.TICKET, _NO_TICKET)
    cursor.set(_Cursor.FIRST, first + tasks)


def _take_part(code: Code, job: _Words, thread: Index) -> Val:
    """Work until no task is left to take. Returns how many the job has."""
    cursor = _Words(code.allocate(f"[{len(_Cursor)} x i64]"))
    cursor.set(_Cursor.TICKET, _NO_TICKET)
    cursor.set(_Cursor.FIRST, 0)
    cursor.set(_Cursor.WAVE, 0)
    scratch = code.offset(job.get(Job.SCRATCH, PTR), "i8", job.get(Job.SCRATCH_BYTES) * thread)
    code.run("walk", [job.address, cursor.address, code.index(0), job.get(Job.STEPS), scratch], declare=False)
    return cursor.get(_Cursor.FIRST)


def _run(target: Target) -> Code:
    """`run(job, board)`: do the job, with the workers of `board` unless that is null."""
    code = Code(target, "run", [PTR, PTR])
    job, board = map(_Words, code.parameters)
    shared = board.address.convert("ptrtoint", I64).differs(0)
    job.set(Job.NEXT, 0)
    job.set(Job.DONE, 0)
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
    return module_text([_walk(target), _run(target), _serve(target)])
