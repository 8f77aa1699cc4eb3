import numpy as np
import pytest
from numpy.testing import assert_array_equal

import einloom as el

A, B = np.arange(24.0).reshape(2, 3, 4), np.arange(40.0).reshape(5, 4, 2)
x, w = el.tensor(A, ("batch", "seq", "embed")), el.tensor(B, ("mlp", "embed", "batch"))
ids = el.tensor([[0, 2], [1, 1]], ("row", "column"))


@pytest.mark.parametrize(
    ("f", "names", "values"),
    [
        (lambda: el.contract(x, w, "embed"), "batch seq mlp", np.einsum("bse,meb->bsm", A, B)),
        (lambda: el.contract(w, x, ("batch", "embed")), "mlp seq", np.einsum("bse,meb->ms", A, B)),
        (lambda: w[{"mlp": 0}] + x, "batch seq embed", A + B[0].T[:, None]),
        (lambda: x - x.transpose("embed", "batch", "seq"), "batch seq embed", 0 * A),
        (lambda: x.sum(("embed", 0)), "seq", A.sum((0, 2))),
        (lambda: x.rename(seq="embed", embed="seq"), "batch embed seq", A),
        (lambda: x.split_axis("embed", heads=2, dim=-1), "batch seq heads dim", A.reshape(2, 3, 2, 2)),
        (lambda: x.merge_axes(("embed", "batch"), "all"), "all seq", A.transpose(2, 0, 1).reshape(8, 3)),
        (lambda: x.sum("embed").expand(key=2), "batch seq key", A.sum(2)[..., None].repeat(2, 2)),
        (lambda: x.sum(("batch", "seq")).expand_like(w), "embed mlp batch", np.tile(A.sum((0, 1)), (2, 5, 1)).T),
        (lambda: x[{"seq": slice(1, None), "batch": -1}], "seq embed", A[-1, 1:]),
        (lambda: el.take(x, ids, axis="seq"), "batch row column embed", A[:, ids.numpy()]),
        (lambda: el.concat([x, x.T], "seq"), "batch seq embed", np.concatenate([A, A], 1)),
        (lambda: el.stack([x, x.T], "copy"), "copy batch seq embed", np.stack([A, A])),
        (lambda: el.top_k(x, 2, "seq")[0], "batch seq embed", A[:, :0:-1]),
        (lambda: el.dynamic_slice(x, ids[0].named("batch"), 1, "seq"), "batch seq embed", A[[0, 1], [0, 2], None]),
    ],
)
def test_operands_align_by_name(f, names, values):
    for result in (f(), el.jit(f)()):
        assert result.names == tuple(names.split())
        assert_array_equal(result, values)


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda: x + w, "expand"),
        (lambda: x + x[{"seq": slice(1)}], "does not stretch"),
        (lambda: x + A, "mix named and unnamed"),
        (lambda: x @ w, "contract"),
        (lambda: el.contract(x, w[{"embed": slice(3)}], "embed"), r"embed=4.*embed=3.*4 vs 3"),
        (lambda: el.contract(x, w, "seq"), 'no axis "seq"'),
        (lambda: x.sum("time"), 'no axis "time"'),
        (lambda: x.rename(seq="batch"), "twice"),
        (lambda: x.named("a"), "one per axis"),
        (lambda: x.split_axis("embed", heads=3, dim=-1), "do not fill"),
        (lambda: el.nn.softmax(x), "axis="),
    ],
)
def test_a_mismatch_names_the_shapes_the_way_out_and_the_line(f, message):
    with pytest.raises(el.ShapeError, match=message) as caught:
        f()
    assert str(caught.value).endswith(f"test_named_axes.py:{f.__code__.co_firstlineno}")


def test_a_scalar_has_no_names_and_meets_anything():
    assert x.sum().names is None and (x.sum() * w).names == w.names and x.sizes == {"batch": 2, "seq": 3, "embed": 4}


SQUARE = el.tensor([[1.0, 2.0], [3.0, 4.0]], ("a", "b"))


@pytest.mark.parametrize(
    ("subscripts", "names", "joined"),
    [
        ("ij,ij->ij", ["ab", "ba"], 'the letter i joins the axes "a" and "b"'),
        ("ij,jk", ["ab", "cd"], 'the letter j joins the axes "b" and "c"'),
        ("ij,jk,jl->ikl", ["ab", "bc", "de"], 'the letter j joins the axes "b" and "d"'),
        ("...i,...i", ["ab", "cb"], 'the ellipsis joins the axes "a" and "c"'),
        ("ii", ["ab"], 'the letter i joins the axes "a" and "b"'),
    ],
)
def test_einsum_warns_when_it_joins_two_names_and_still_goes_by_position(subscripts, names, joined):
    operands = [SQUARE.named(*own) for own in names]
    for einsum in (el.einsum, el.jit(el.einsum, static_argnums=0)):
        with pytest.warns(UserWarning, match=joined) as caught:
            result = einsum(subscripts, *operands)
        assert [warning.filename for warning in caught] == [__file__]
        assert_array_equal(result, np.einsum(subscripts, *map(np.asarray, operands)))


@pytest.mark.filterwarnings("error")
def test_einsum_is_silent_where_names_agree_or_are_absent():
    assert el.einsum("ij,ji->ij", SQUARE, SQUARE.T).names == ("a", "b")
    assert el.einsum("ij,kl->ijkl", SQUARE, SQUARE).names is None
    assert el.einsum("ij,ji->ij", SQUARE, SQUARE.unnamed()).names == ("a", "b")
