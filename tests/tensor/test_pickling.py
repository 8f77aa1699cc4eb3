import pickle

import numpy as np

import einloom as el

# pickle.dumps(el.tensor([[1.5, -2.0]], ("a", "b"))) in the first release.
FIRST_RELEASE = bytes.fromhex(
    "800495cf000000000000008c1865696e6c6f6f6d2e5f74656e736f722e6372656174696f6e948c0674656e736f72949394288c166e756d70"
    "792e5f636f72652e6d756c74696172726179948c0c5f7265636f6e7374727563749493948c056e756d7079948c076e646172726179949394"
    "4b0085944301629487945294284b014b014b02869468068c0564747970659493948c02663494898887945294284b038c013c944e4e4e4aff"
    "ffffff4affffffff4b007494628943080000c03f000000c0947494628c0161948c01629486944e8c0363707594749452942e"
)


def test_a_pickle_from_the_first_release_loads():
    assert b"einloom._tensor.creation" in FIRST_RELEASE
    x = pickle.loads(FIRST_RELEASE)
    assert (x.names, x.dtype, x.numpy().tolist()) == (("a", "b"), np.float32, [[1.5, -2.0]])


def test_a_new_pickle_names_nothing_private():
    pickled = pickle.dumps(el.tensor([1, 2], "a", "int32"))
    x = pickle.loads(pickled)
    assert (x.names, x.dtype, x.numpy().tolist()) == (("a",), np.int32, [1, 2])
    assert b"einloom" in pickled and b"einloom." not in pickled
