import pytest

from densecap3d.viz.tables import HEADINGS, print_scores


@pytest.fixture
def lines(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")

    def show(rows, title="Scores"):
        print_scores(rows, title)
        return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]

    return show


def test_the_widest_scores_fit_80_columns(lines):
    scores = {f"{name}@{level}": 100.0 for name in HEADINGS for level in (0.5, 0.25)}
    scores |= {"meteor@0.5": None, "matched@0.25": 7875, "matched@0.5": 1333.4, "objects": 7875}
    shown = lines({"blind control": scores})
    assert "blind control 0.25 100.00 100.00 100.00 100.00 100.00 100.00 100.00 7875/7875" in shown
    assert "0.5 100.00 100.00 n/a 100.00 100.00 100.00 100.00 1333/7875" in shown


def test_only_present_scores_get_columns(lines):
    assert {"IoU mAP", "model 0.5 12.00"} <= set(lines({"model": {"map@0.5": 12, "objects": 3}}))
    assert {"CIDEr matched", "model 41.66 2/3"} <= set(
        lines({"model": {"cider": 41.66, "matched": 2, "objects": 3}})
    )


def test_names_are_not_markup(lines):
    assert {"[/bold]", "[red]x 1.00"} <= set(lines({"[red]x": {"cider": 1}}, "[/bold]"))


def test_precision_recall_and_f1_get_a_line_each(lines):
    scores = {
        "cider@0.5": 4,
        "cider_precision@0.5": 1,
        "cider_recall@0.5": 4,
        "cider_f1@0.5": 1.6,
        "map@0.5": 9,
    }
    assert lines({"model": scores})[-3:] == ["model P 0.5 1.00", "R 0.5 4.00", "F1 0.5 1.60 9.00"]
