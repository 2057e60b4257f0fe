import random
import re
import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        return capsys.readouterr().out

    return run


def losses(output):
    return [float(loss) for loss in re.findall(r"loss (\d+\.\d+)", output)]


def test_word_vectors_find_words_that_share_their_contexts(run, tmp_path):
    rng, path = random.Random(0), tmp_path / "text.txt"
    topics = [
        [f"{topic}{letter}" for letter in "abcdefg"] for topic in ("café", "sea", "sky", "oak")
    ]
    lines = [" ".join(rng.choices(rng.choice(topics), k=150)) for _ in range(100)]
    path.write_bytes("\r\n\r\n".join(lines).encode("utf-8-sig"))
    output = run("word_vectors.py", path, "--steps", 25, "--words", "Caféa")
    assert losses(output)[-1] < losses(output)[0] / 2
    assert set(re.search("caféa: (.*)", output)[1].split(", ")) == set(topics[0][1:])
    assert "stock torch" in output


def test_a_word_keeps_its_marks_however_it_was_typed():
    words_of = runpy.run_path(str(EXAMPLES / "word_vectors.py"))["words_of"]
    assert words_of("Café, cafe\u0301_2 हिन्दी") == ["café", "café", "हिन्दी"]


@pytest.mark.parametrize("content, message", [(b"\xff\xfe", "UTF-8"), (b"too short", "two words")])
def test_word_vectors_explain_a_bad_file(run, tmp_path, content, message):
    (tmp_path / "text.txt").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        run("word_vectors.py", tmp_path / "text.txt")


def test_recommender_learns_from_a_file_however_it_was_saved(run, tmp_path):
    rng, path = random.Random(0), tmp_path / "clicks.csv"
    pairs = [(rng.randrange(9), rng.randrange(20)) for _ in range(300)]
    lines = ["user,click,item", *(f"u{user},{item % 2},i{item}" for user, item in pairs)]
    path.write_text("\n".join(lines))
    clean = run("recommender.py", path)
    assert losses(clean)[1] < losses(clean)[0] / 2
    path.write_bytes(("\r\n\r\n".join(lines) + "\r\n,,\r\n").encode("utf-8-sig"))
    assert run("recommender.py", path) == clean
    path.write_text("\n".join([*lines, "u1,maybe,i1"]))
    with pytest.raises(SystemExit, match="line 302: click is 'maybe'"):
        run("recommender.py", path)


def test_the_self_check_trains_as_torch_does(capsys):
    runpy.run_module("torch_lookup_ops", run_name="__main__")
    output = capsys.readouterr().out
    (first, last), (_, stock_last) = re.findall(r"loss (\S+) -> (\S+)", output)
    assert float(last) < float(first) and float(last) == pytest.approx(float(stock_last), abs=2e-4)
    assert "instruction set" in output
