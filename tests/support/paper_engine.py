"""The engine's bookkeeping with no model: a page's entry or a slot holds a hash of the tokens that led to it."""

from itertools import accumulate, chain
from types import SimpleNamespace

from einloom._engine.cache import StateCache
from einloom._engine.cache_size import CacheSize, PoolSize
from einloom._engine.draft_model import DraftModel
from einloom._engine.kinds import FULL_PAGES, RecurrentSlots, WindowPages
from einloom._engine.scheduler import Scheduler, StepLimits
from einloom._engine.sequences import Scheduled
from einloom._ops.paged import PAGE
from einloom._ops.recurrence import FRESH

SLOTS = RecurrentSlots(10**6)
VOCAB = 1000


class Job(Scheduled):
    is_paused = False
    sampler = SimpleNamespace(draws=None)

    def __init__(self, prompt, new=1, scope=b"", scores=False):
        super().__init__(list(prompt), 0 if scores else len(prompt) - 1, scope)
        self.left, self.scores = len(prompt) if scores else new, scores
        self.pasts = [hash(scope)]


def following(tokens):
    return (sum(tokens) + len(tokens)) % 3


def _hashes(past, tokens):
    return list(accumulate(tokens, lambda past, token: hash((past, token)), initial=past))


class PaperRunner:
    """Checks that each chunk finds its own past, and overwrites nothing that another could read."""

    def __init__(self, cache, kinds, guess=following):
        self.cache, self.guess, self.memory = cache, guess, {}
        self.tables = {kind: tables for kind, tables in cache.tables.items() if kind in kinds}
        self.routes = next((routes for kind, routes in cache.routes.items() if kind in kinds), None)
        self.texts = {}

    def run(self, chunks):
        assert all(chunk.ids for chunk in chunks)
        pasts = [self.pasts(chunk) for chunk in chunks]
        for kind, tables in self.tables.items():
            self.attend(kind, tables, chunks, pasts)
        if self.routes:
            self.recur(chunks, pasts)
        return SimpleNamespace(likeliest=[self.guess(self.texts[chunk.sequence]) for chunk in chunks], is_remote=False)

    def pasts(self, chunk):
        """A hash for each count of tokens."""
        job, start, ids, _ = chunk
        assert ids[: max(len(job.tokens) - start, 0)] == job.tokens[start : chunk.stop]
        self.texts[job] = (job.tokens if start <= len(job.tokens) else self.texts[job])[:start] + ids
        job.pasts[-1:] = _hashes(job.pasts[-1], job.tokens[len(job.pasts) - 1 :])
        return job.pasts[:-1] + _hashes(job.pasts[-1], self.texts[job][len(job.tokens) :])

    def attend(self, kind, tables, chunks, pasts):
        for (job, start, ids, _), past in zip(chunks, pasts):
            for position in range(start, start + len(ids)):
                page = tables.table(job)[position // PAGE]
                assert tables.pool._holders[page] == 1 and page not in tables.pool._key_of
                self.memory.setdefault((kind, page), [None] * PAGE)[position % PAGE] = past[position + 1]
        for chunk, past in zip(chunks, pasts):
            first = max(chunk.start + 1 - kind.window, 0) if isinstance(kind, WindowPages) else 0
            assert first // PAGE >= tables.first_held(chunk.sequence.published)
            pages = tables.table(chunk.sequence)[first // PAGE : (chunk.stop - 1) // PAGE + 1]
            entries = list(chain.from_iterable(self.memory[kind, page] for page in pages))
            assert entries[first % PAGE :][: chunk.stop - first] == past[first + 1 : chunk.stop + 1]

    def recur(self, chunks, pasts):
        routes, pool = (
            [self.routes.route(chunk.sequence, chunk.start, chunk.stop) for chunk in chunks],
            self.routes.pool,
        )
        saved = [slot for route in routes for slot in route.saves.values()]
        assert len(set(saved)) == len(saved)
        for chunk, past, route in zip(chunks, pasts, routes):
            assert chunk.start == 0 if route.load == FRESH else self.memory[route.load] == past[chunk.start]
            assert route.load not in saved or route.load in route.saves.values()
            for count, slot in route.saves.items():
                assert chunk.start < count <= chunk.stop and pool._holders[slot] == 1 and not pool.is_snapshot(slot)
                self.memory[slot] = past[count]


class PaperEngine:
    """`pools` has the sizes of the other kinds. A draft model has those of `draft_kinds`, and is sometimes wrong."""

    def __init__(self, pages=100, kept=None, pools=None, draft_kinds=None, draft_context=10**6, **limits):
        sizes = {FULL_PAGES: PoolSize(pages, kept or pages)}
        sizes |= {
            kind: size if isinstance(size, tuple) else PoolSize(size, size) for kind, size in (pools or {}).items()
        }
        self.cache, self.limits, self.draft = StateCache(CacheSize(sizes, 0)), StepLimits(**limits), None
        self.scheduler = Scheduler(self.cache, self.limits)
        self.runner = PaperRunner(self.cache, [kind for kind in sizes if not getattr(kind, "of_draft_model", False)])
        if draft_kinds is not None:
            runner = PaperRunner(self.cache, draft_kinds, lambda tokens: following(tokens) + (len(tokens) % 7 == 0))
            self.draft = DraftModel(runner, SimpleNamespace(vocab=VOCAB, context_length=draft_context))

    def add(self, *jobs):
        for job in jobs:
            self.scheduler.add(job)
        return jobs

    def step(self, drafts=lambda job: []):
        """`drafts` gives a job's guesses, or how many it wants of the draft model. Gives each job's count of tokens."""
        chunks = self.with_drafts(self.scheduler.plan(), drafts)
        assert len(chunks) <= self.limits.sequences
        self.runner.run(chunks)
        accepted = {chunk.sequence: self.hand_out(chunk) for chunk in chunks}
        if self.draft:
            self.draft.follow(accepted)
        for job, count in accepted.items():
            self.cache.advance(job, count)
            if not job.left:
                self.scheduler.remove(job)
        for kind, pool in self.cache.pools.items():
            assert pool.held + pool.idle + len(pool._empty) == pool.used <= self.cache.size.pools[kind].total
        return {chunk.sequence: len(chunk.ids) for chunk in chunks}

    def with_drafts(self, chunks, drafts):
        guesses, for_model = {}, {}
        for job, _, _, rows in chunks:
            if job.is_decoding and rows and not job.scores:
                wanted = drafts(job)
                if isinstance(wanted, list):
                    guesses[job] = wanted[: self.scheduler.room_for_drafts(job, len(wanted))]
                elif count := self.scheduler.room_for_drafts(job, wanted):
                    for_model[job] = count
        if for_model:
            guesses |= self.draft.draft(for_model)
        more = [guesses.get(chunk.sequence, []) for chunk in chunks]
        return [chunk._replace(ids=chunk.ids + own, rows=chunk.rows + len(own)) for chunk, own in zip(chunks, more)]

    def hand_out(self, chunk):
        job, position = chunk.sequence, chunk.stop - chunk.rows
        assert position == min(job.first_wanted, chunk.stop)
        for token in chunk.ids[position - chunk.start :]:
            if not job.left or token != job.tokens[position]:
                break
            position, job.first_wanted, job.left = position + 1, job.first_wanted + 1, job.left - 1
            if not job.scores:
                job.tokens.append(following(job.tokens))
        return position

    def finish(self, *jobs):
        """Gives how many tokens ran."""
        self.add(*jobs)
        tokens = 0
        while any(job.left for job in jobs):
            ran = self.step()
            assert ran
            tokens += sum(ran.values())
        return tokens

    def reused(self, prompt, new=1, **options):
        self.finish(job := Job(prompt, new, **options))
        return job.reused


def guesses(job, right, wrong):
    tokens = list(job.tokens)
    for number in range(right + wrong):
        tokens.append(following(tokens) + (number == right))
    return tokens[len(job.tokens) :]
