"""A Hugging Face data set from the set-up must have the same rows everywhere. A later one is rebuilt."""

import pickle

import pytest

from support.pictures import bytes_of_nodes
from torchpass_hpc.refusal import Refusal
from torchpass_hpc.search.codecs.variables import Roots
from torchpass_hpc.search.script_state import ScriptState

ROWS = 5000


@pytest.fixture(params=["in memory", "mapped"])
def holding(request, tmp_path):
    import datasets

    def make():
        return datasets.Dataset.from_dict({"x": range(ROWS), "text": [[f"row {n}"] for n in range(ROWS)]})

    make().save_to_disk(tmp_path / "rows")

    def start(prepare=lambda rows: rows):
        rows = make() if request.param == "in memory" else datasets.load_from_disk(tmp_path / "rows")
        held = [prepare(rows)]
        program = ScriptState(lambda: Roots({"loop 0": held}))
        program.end_setup([])
        return held, program

    return start


def snapshot(program):
    program.release()
    assert program.prepare(), program.obstacle
    return pickle.loads(pickle.dumps(program.capture(), 5))


def joined(rows):
    import datasets

    return datasets.concatenate_datasets([rows.select(range(7, 20)), rows.select(range(3))])


CHANGES = {
    "fewer columns": lambda rows: rows.remove_columns("text"),
    "slice": lambda rows: rows.select(range(2, 12)),
    "shuffle": lambda rows: rows.shuffle(seed=1),
    "map": lambda rows: rows.map(lambda row: {"y": row["x"] * 2}),
    "filter": lambda rows: rows.filter(lambda row: row["x"] % 3).rename_column("x", "y"),
    "format": lambda rows: rows.with_format("numpy", columns=["x"]),
    "format in place": lambda rows: rows.set_format("torch", columns=["x"]) or rows,
    "joined": joined,
}


def contents(rows):
    return repr([rows[n] for n in (0, 1, len(rows) // 2, -1)]), rows.to_dict(), rows.features


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_one_that_is_made_during_training_is_carried_and_rolled_back(holding, change):
    held, program = holding()
    snapshot(program)
    held[0] = change(held[0])
    expected, saved = contents(held[0]), snapshot(program)
    held[0] = held[0].select([1, 0])
    program.restore(saved)
    assert contents(held[0]) == expected

    for _ in range(2):  # A replacement's snapshot must serve its own replacement.
        held, program = holding()
        program.restore(saved)
        assert contents(held[0]) == expected
        saved = snapshot(program)


def test_a_tokenizers_settings_and_a_kept_batch_are_carried(holding):
    import tokenizers
    import transformers

    def tokenizer(_):
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "a": 1}, "?"))
        return transformers.PreTrainedTokenizerFast(tokenizer_object=words)

    held, program = holding(tokenizer)
    held[0].padding_side = "left"
    held.append(held[0](["a", "b"], return_tensors="pt"))
    second, other = holding(tokenizer)
    other.restore(snapshot(program))
    assert second[0].padding_side == "left" and second[1]["input_ids"].tolist() == [[1], [0]]


def test_columns_from_the_set_up_are_not_copied(holding):
    held, program = holding()
    held.append(held[0].remove_columns("x").select(range(1, ROWS)))
    assert bytes_of_nodes(snapshot(program)) < ROWS


def test_a_set_up_that_differs_in_two_rows_is_found_out(holding):
    def swapped(first):
        order = list(range(ROWS))
        order[first], order[first + 1] = first + 1, first
        return holding(lambda rows: rows.select(order))[1]

    swapped(1000).restore(snapshot(swapped(1000)))
    with pytest.raises(Refusal, match="has other rows here"):
        swapped(2000).restore(snapshot(swapped(1000)))
