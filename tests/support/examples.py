"""Looking at what a data set teaches."""

from itertools import groupby

from einloom._training.data.labelled import IGNORED


def exchanges(dataset):
    """Each run of learnt ids, after all the ids before it."""
    found = []
    for example in dataset.examples:
        ids, start = example.ids.tolist(), 0
        for is_learnt, run in groupby(example.labels != IGNORED):
            end = start + len(list(run))
            if is_learnt:
                found.append((ids[:start], ids[start:end]))
            start = end
    return found
