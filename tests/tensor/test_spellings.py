"""Names from other libraries, and typos, are answered with ours."""

import copy
import inspect
import pickle
import re
import subprocess
import sys
from functools import reduce

import pytest

import einloom as el
from einloom._tensor.spelling_table import OUR_SPELLINGS
from einloom._tensor.spellings import MissingName

x = el.ones((2, 3))


def found(path):
    first, *rest = path.split(".")
    return reduce(getattr, rest, {"el": el, "x": x, "Tensor": x}[first])


def test_every_suggestion_exists_and_no_name_in_the_table_does():
    for place, entries in OUR_SPELLINGS.items():
        names = " ".join(entries).split()
        assert len(set(names)) == len(names)
        assert [name for name in names if hasattr(found(place), name)] == []
        for path in re.findall(r"\b(?:el|x)(?:\.[a-zA-Z_]\w*)+", " ".join(entries.values())):
            found(path)


@pytest.mark.parametrize(
    ("path", "advice"),
    [
        ("el.concatenate", "module 'einloom' has no attribute 'concatenate'; use el.concat"),
        ("el.arccos", "use el.acos"),
        ("el.softmax", "use el.nn.softmax"),
        ("el.PRNGKey", "el.random.key"),
        ("el.flatten", "use el.reshape"),
        ("el.vector_norm", "use el.linalg.vector_norm"),
        ("el.rename", "use x.rename"),
        ("el.linalg.norm", "use el.linalg.vector_norm"),
        ("el.linalg.matmul", "use el.matmul"),
        ("x.view", "'Tensor' object has no attribute 'view'; use x.reshape"),
        ("x.unsqueeze", "use el.expand_dims"),
        ("x.prod", "use the function el.prod"),
        ("x.softmax", "use the function el.nn.softmax"),
        ("x.backward", "el.grad"),
        ("x.exp_", "never change in place, so keep the result: use the function el.exp"),
        ("el.zeors", "did you mean el.zeros?"),
        ("x.reshap", "did you mean x.reshape"),
        ("el.concatenete", "if you meant concatenate, use el.concat"),
    ],
)
def test_advice(path, advice):
    with pytest.raises(AttributeError) as caught:
        found(path)
    assert advice in str(caught.value) and isinstance(caught.value, el.Error)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_advice_for_the_modules_of_layers_and_draws():
    assert "use el.nn.attention" in str(MissingName("einloom.nn", "scaled_dot_product_attention"))
    assert "use el.tanh" in str(MissingName("einloom.nn", "tanh"))
    assert "use el.random.key" in str(MissingName("einloom.random", "PRNGKey"))


def test_other_names_are_plainly_missing():
    for path in ("el.quux", "x._shape", "x.__cuda_array_interface__"):
        with pytest.raises(AttributeError, match=r"has no attribute '\w+'$"):
            found(path)
    assert copy.deepcopy(x).shape == x.shape
    script = "import sys, einloom; assert not hasattr(einloom, '__wrapped__') and 'numpy' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda: x.sum(dim=0), "sum has no argument 'dim'; write axis="),
        (lambda: el.max(x, 0, keepdim=True), "write keepdims="),
        (lambda: el.concat([x, x], dim=1), "write axis="),
        (lambda: el.permute_dims(x, dims=(1, 0)), "write axes="),
        (lambda: el.linalg.vector_norm(x, p=1), "write ord="),
    ],
)
def test_pytorch_s_keywords(call, advice):
    with pytest.raises(TypeError, match=rf"{advice}\n  at test_spellings\.py"):
        call()


def test_a_function_that_explains_keywords_is_still_itself():
    assert list(inspect.signature(el.sum).parameters) == ["x", "axis", "dtype", "keepdims"]
    assert pickle.loads(pickle.dumps(el.sum)) is el.sum
