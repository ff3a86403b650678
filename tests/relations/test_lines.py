"""The sorted lines that a packed graph is made of, against a dict."""

import random

import pytest

from counterfoil.relations.lines import SortedLines, nodes_of


@pytest.mark.parametrize("seed", range(5))
def test_every_version_reads_as_the_dict_that_it_was_made_from(seed, monkeypatch):
    monkeypatch.setattr("counterfoil.relations.lines.PAGE_CHARACTERS", 16)  # so that the tree is deep
    monkeypatch.setattr("counterfoil.relations.lines.BRANCH_CHILDREN", 2)
    rng = random.Random(seed)
    keys = sorted({"".join(rng.choices("ab é水", k=rng.randint(1, 4))) for _ in range(300)})
    versions = [(SortedLines(), {})]
    for _ in range(30):
        values = rng.choice([[None], ["", "x", "long" * 20], [None, "", "y"]])
        chosen = rng.sample(keys, rng.choice([1, 10, len(keys)]))
        updates = {key: rng.choice(values) for key in sorted(chosen)}
        lines, expected = versions[-1]
        lines = lines.updated(list(updates.items()))
        if rng.random() < 0.3:
            lines = SortedLines([node for text in lines.texts(100) for node in nodes_of(text)])
        versions.append((lines, {k: v for k, v in (expected | updates).items() if v is not None}))
    for lines, expected in versions:
        assert [lines.get(key) for key in keys] == [expected.get(key) for key in keys]
        for prefix in ["", *rng.sample(keys, 10)]:
            matching = sorted(key for key in expected if key.startswith(prefix))
            assert list(lines.scan(prefix)) == [(key[len(prefix) :], expected[key]) for key in matching]
