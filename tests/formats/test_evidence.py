import csv

import pytest
from tests.metrics.scenes import random_scenes, results_of

from densecap3d.formats.evidence import ObjectEvidence, read_evidence, write_evidence
from densecap3d.metrics import Evaluator
from densecap3d.structures.errors import InputError

TEXTS = ["=1+1", "+a", " -b", "@c", "'s", "007", "1e5", "1/2", "NA", "null", 'a, "b"; é 椅', "2 chairs"]


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "results.evidence.csv"
    rows = [ObjectEvidence(0, text, 1, "found", text, [text, text], {"cider": 1.5}, text) for text in TEXTS]
    write_evidence(path, rows)
    assert list(read_evidence(path)) == rows
    return path


@pytest.mark.parametrize("seed", range(3))
def test_the_table_is_read_as_it_was_written(tmp_path, seed):
    described, scenes = random_scenes(4, seed)
    evaluator = Evaluator(described | {("scene0000_00", 99): [("no", "box")]}, "vote2cap")
    evidence = evaluator.score(results_of(evaluator, scenes)).evidence
    write_evidence(tmp_path / "a.csv", evidence)
    for read, written in zip(read_evidence(tmp_path / "a.csv"), evidence, strict=True):
        assert list(read) == [pytest.approx(value, abs=1e-4) for value in written]


def test_a_table_of_version_1_is_read_whole(tmp_path):
    (tmp_path / "old.csv").write_text(
        "seed,scene_id,object_id,class,size_group,outcome,iou,caption,references,cider@0.5,"
        "true_x,true_y,true_z,true_dx,true_dy,true_dz,box_x,box_y,box_z,box_dx,box_dy,box_dz,"
        "box_class,objectness,predictions,format_version\n"
        "0,hall,4,chair,small,missed,0.5,,a chair,1.5,0,0,0,1,1,1,0,0,0,1,1,2,sofa,0.9,7,1\n"
    )
    true_box, box = [0, 0, 0, 1, 1, 1], [0, 0, 0, 1, 1, 2]
    scored = 0, "hall", 4, "missed", None, ["a chair"], {"cider@0.5": 1.5}
    expected = ObjectEvidence(*scored, "chair", "small", true_box, box, 0.5, "sofa", 0.9, 7)
    assert list(read_evidence(tmp_path / "old.csv")) == [expected]


def test_text_stays_text_in_a_spreadsheet(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    for column in ("scene_id", "class", "caption"):
        assert [row[column] for row in rows] == [f"'{text}" for text in TEXTS[:-2]] + TEXTS[-2:]


def test_pandas_reads_text_as_text_and_numbers_as_numbers(path):
    table = pytest.importorskip("pandas").read_csv(path)
    assert (table["seed"].sum(), table["cider"].mean(), table["iou"].count()) == (0, 1.5, 0)
    assert [caption.removeprefix("'") for caption in table["caption"]] == TEXTS


def test_control_characters_are_spelt_out(tmp_path):
    write_evidence(tmp_path / "a.csv", [ObjectEvidence(0, "s", 1, "found", "\x1b[0m\ud800", ["a\nb"], {})])
    assert next(read_evidence(tmp_path / "a.csv"))[4:6] == (r"\x1b[0m\ud800", [r"a\nb"])


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (",2\n", ",3\n", "line 3.*format is '3'"),
        (",2\n", "\n", "fewer cells"),
        ("1.5", "many", "many"),
        ('"outcome"', '"other"', "no column 'outcome'"),
        (",", ";", "line 1"),
    ],
)
def test_a_changed_table_is_refused(path, old, new, cause):
    path.write_text(path.read_text("utf-8").replace(old, new), "utf-8")
    with pytest.raises(InputError, match=f"evidence.csv.*{cause}"):
        list(read_evidence(path))
