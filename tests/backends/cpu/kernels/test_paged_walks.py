"""A token alone takes several heads through the pages together, and must get the bits that it has in a chunk."""

import numpy as np
import pytest

import einloom as el
from einloom._backends.cpu.device import CPU
from tests.support.compiled import assert_close, assert_same_bits
from tests.support.pages import paged_attention, random_pages

RNG = np.random.default_rng(0)
LENGTHS = [300, 17, 129, 40]


@pytest.mark.parametrize(
    ("heads", "group", "dim", "options"), [(51, 1, 22, {}), (17, 3, 64, {"window": 150, "softcap": 2.0})]
)
def test_more_heads_than_one_walk_takes_on_threads_that_divide_them(heads, group, dim, options):
    pages = random_pages(RNG, LENGTHS, heads, dim, "float16")
    owners, limits = np.array([0, 1, 2, 3, 0]), np.array([300, 17, 129, 0, 256])
    q = RNG.standard_normal((len(owners), heads, group, dim), np.float32)

    def attend(copies, threads):
        """Neighbouring tokens of one sequence are a chunk."""
        with CPU.using_threads(threads):
            f = el.jit(lambda *given: paged_attention(*given, **options), dynamic={"seq": 10})
            queries = el.tensor(q.repeat(copies, 0), ("seq", "heads", "group", "dim"))
            return f(queries, *pages, *(el.tensor(x.repeat(copies), "seq") for x in (owners, limits))).numpy()[::copies]

    in_chunks = attend(copies=2, threads=1)
    assert_close(in_chunks, paged_attention(q, *pages, owners, limits, **options), 2e-5)
    for threads in (1, 3):
        assert_same_bits(attend(copies=1, threads=threads), in_chunks)
