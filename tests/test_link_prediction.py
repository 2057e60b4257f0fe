import random
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

SCRIPT = str(Path(__file__).parents[1] / "examples" / "link_prediction.py")


@pytest.fixture
def graph(tmp_path):
    """Six clubs of five, where each member knows the others and follows all of the next club."""
    people = [(club, f"p{club} é{seat}") for club in range(6) for seat in range(5)]
    lines = [
        f"{head}\t{relation}\t{tail}"
        for first, head in people
        for second, tail in people
        for step, relation in enumerate(["knows", "follows"])
        if second == (first + step) % 6
    ]
    random.Random(0).shuffle(lines)
    for name, part in (("valid", lines[:15]), ("test", lines[15:30]), ("train", lines[30:])):
        (tmp_path / f"{name}.txt").write_text("\n".join(part), "utf-8")
    return tmp_path


def run(folder, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [SCRIPT, str(folder), "--epochs", "10"])
    runpy.run_path(SCRIPT, run_name="__main__")
    return capsys.readouterr().out


def test_it_finds_the_missing_links_however_the_files_were_saved(graph, monkeypatch, capsys):
    path = graph / "train.txt"
    path.write_bytes(path.read_text("utf-8").replace("\n", " \t\r\n\r\n").encode("utf-8-sig"))
    output = run(graph, monkeypatch, capsys)
    assert "30 entities, 2 relations; triples: 270 train" in output
    assert float(re.search(r"test MRR (\S+)", output)[1]) > 0.9
    assert "stock torch" in output


def test_a_name_is_the_same_however_it_was_typed(tmp_path):
    path = tmp_path / "train.txt"
    path.write_text('"é a"\tr\t"b\ne\u0301\xa0a\tr\tb\n', "utf-8")
    assert runpy.run_path(SCRIPT)["read_triples"](path) == [["é a", "r", "b"]] * 2


@pytest.mark.parametrize(
    "content, message",
    [(b"a\tb\tc\na b c", "line 2: needs a head"), (b"\xff\xfe", "UTF-8"), (b"\n", "no triples")],
)
def test_a_bad_file_is_explained(graph, content, message, monkeypatch, capsys):
    (graph / "valid.txt").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        run(graph, monkeypatch, capsys)


def test_other_right_answers_are_filtered_and_ties_share_their_ranks():
    example = runpy.run_path(SCRIPT)
    model, _ = example["our_model"]((5, 1))
    with torch.no_grad():
        model.relations.weight.zero_()[0, 0] = 1
        model.entities.weight.zero_()[:, 0] = torch.tensor([1.0, 9, 8, 2, 2])
    # Entity 1 is filtered, 2 is ahead and 4 is level.
    mrr = example["filtered_mrr"](model, torch.tensor([[0, 0, 3]]), {(0, 0): [1, 3]})
    assert mrr == pytest.approx(1 / 2.5)
    with torch.no_grad():
        model.entities.weight.fill_(torch.nan)
    assert example["filtered_mrr"](model, torch.tensor([[0, 0, 3]]), {(0, 0): [3]}) <= 1 / 5
