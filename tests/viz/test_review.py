import json
from itertools import combinations

import numpy as np
import pytest
from tests.viz.samples import MARKUP, two_boxes
from tests.viz.screen import DESKTOP, PHONE, lid, place, surface, texts, written

from densecap3d.cli.main import main
from densecap3d.formats.annotations import read_annotations, references
from densecap3d.formats.evidence import ObjectEvidence
from densecap3d.formats.predictions import CORNERS
from densecap3d.formats.scans import read_objects
from densecap3d.structures.classes import CLASSES
from densecap3d.structures.prose import sentence
from densecap3d.viz.review import write_review

ROOM = two_boxes().scan
BOXES = np.c_[ROOM.objects.center, ROOM.objects.size]


def row(scene_id, object_id, outcome, iou, cider, caption=None):
    scores = {"cider@0.5": cider, "cider@0.25": 33.0, "attainable_cider": 200.0}
    box = (
        {"box": BOXES[object_id].tolist(), "iou": iou, "box_label": "sofa", "objectness": 0.9} if iou else {}
    )
    said = ["a red thing", "a blue thing"][object_id]
    return ObjectEvidence(0, scene_id, object_id, outcome, caption, [said], scores, predictions=2, **box)


FIRST = [
    row("a", 0, "found", 0.6, 150.0, "a red chair"),
    row("a", 1, "found", 0.9, 20.0, "a red table"),
    row("b", 0, "badly_boxed", 0.3, 0.0, "a chair"),
    row("b", 1, "missed", 0.4, 0.0),
    row("c", 0, "missed", None, 0.0),
]


@pytest.fixture
def show(visit, tmp_path):
    def show(runs, classes=CLASSES, notes=(), **options):
        write_review(tmp_path / "x.html", runs, lambda name: two_boxes(name).scan, classes, notes)
        return visit(tmp_path / "x.html", **options)

    return show


def listed(page, rows="li"):
    places = page.locator(f"#list > {rows} > button .place").all_text_contents()
    return " ".join(text.replace(", object ", "") for text in places)


def test_the_worst_chair_and_its_references_are_found(rooms, visit, tmp_path, monkeypatch):
    """Every object gets its true box and a reference, but for a missed non-chair and one chair."""
    annotations = rooms / "scanrefer/ScanRefer_filtered_train.json"
    described, submission, chairs = references(read_annotations(annotations)), {}, []
    for name, objects in read_objects(rooms / "scannet", sorted({key[0] for key in described})[:4]).items():
        for center, size, label, object_id in zip(*vars(objects).values(), strict=True):
            entry = {"caption": " ".join(described[name, object_id][0]), "obj_prob": [0.1, 0.9]}
            entry |= {"box": (center + CORNERS * size / 2).tolist(), "sem_prob": np.eye(18)[label].tolist()}
            submission.setdefault(name, []).append(entry)
            chairs += [((name, object_id), entry)] * (CLASSES[label] == "chair")
    worst, entry = chairs[-2]
    entry["caption"] = "a purple giraffe"
    entries = next(iter(submission.values()))
    del entries[next(k for k, one in enumerate(entries) if not one["sem_prob"][CLASSES.index("chair")])]
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pred.json").write_text(json.dumps(submission))
    (tmp_path / "split.txt").write_text("\n".join(submission))
    scans = f"--scans={rooms / 'scannet'}"
    options = ["--split=split.txt", "--no-meteor", "--out=s.json"]
    main(["score", "pred.json", scans, f"--annotations={annotations}", *options])
    main(["review", "s.json", scans, "--html=x.html"])

    page = visit(tmp_path / "x.html")
    assert page.inner_text(".selected .kind") == "missed"
    assert (
        page.inner_text("#runs .score")
        == f"CIDEr {json.loads((tmp_path / 's.json').read_text())['cider@0.5']:.2f}"
    )
    page.select_option("#class", "chair")
    assert page.inner_text("#summary").startswith(f"{len(chairs)} of ")
    assert listed(page, ".selected:first-child") == f"{worst[0]}{worst[1]}"
    said = [sentence(" ".join(tokens)) for tokens in described[worst]]
    assert page.locator(".selected #references li:visible").all_inner_texts() == said
    assert page.locator(".selected :is(.kind, .score, .caption)").all_inner_texts() == [
        "badly described",
        "IoU 1.00 · CIDEr 0.0",
        "A purple giraffe.",
    ]
    assert "A purple giraffe." in texts(page) and said[0] in " ".join(texts(page))


def test_the_keys_step_through_the_objects_and_the_stage_follows(show):
    page = show({"run": FIRST})
    assert listed(page) == "c0 b1 b0 a1 a0" and "model" not in texts(page)
    for key, chosen, color in ("k", "c0", "red"), ("ArrowDown", "b1", "blue"), ("j", "b0", "red"):
        page.keyboard.press(key)
        x, y = place(page, "true" if chosen == "c0" else "model").astype(int)
        assert listed(page, ".selected") == chosen and lid(surface(page), color)[y, x]
        assert page.inner_text("#references li") == f"A {color} thing."
    assert page.inner_text(".selected .about") == "Box: sofa · objectness 0.90 · CIDEr@0.25 33.0"
    for (_, a, _), (_, b, _) in combinations(written(page), 2):  # the two boxes are the same
        assert a[2] < b[0] or b[2] < a[0] or a[3] + 6 < b[1] or b[3] + 6 < a[1]
    page.focus("#overlay")
    page.keyboard.press("ArrowDown")
    assert listed(page, ".selected") == "b0"
    with page.expect_download() as download:
        page.click("#save")
    assert download.value.suggested_filename == "b.png" and "A chair." in texts(page, "picture")


def test_an_object_above_the_cut_is_not_cut_off(show, monkeypatch):
    monkeypatch.setattr("densecap3d.viz.viewer._cut", lambda *_: 0.2)
    assert lid(surface(show({"run": [FIRST[1]]})), "blue").sum() > 100
    monkeypatch.setattr("densecap3d.viz.viewer._cut", lambda *_: 0.75)
    assert show({"run": [FIRST[1]]}).input_value("#cut") == "0.75"


def test_filters_by_outcome_class_and_word(show):
    page = show({"run": FIRST})
    for kind, objects in {
        "missed": "c0 b1",
        "badly boxed": "b0",
        "badly described": "a1",
        "found": "a0",
    }.items():
        page.select_option("#kind-0", kind)
        assert listed(page) == objects
    page.select_option("#kind-0", "")
    page.locator("#words").press_sequentially("red")
    for within, objects in {"all": "c0 b0 a1 a0", "references": "c0 b0 a0", "captions": "a1 a0"}.items():
        page.select_option("#within", within)
        assert listed(page) == objects
    assert page.inner_text("#runs .score") == "CIDEr 85.00"
    page.select_option("#class", "chair")
    assert listed(page) == "a0"
    page.locator("#words").press_sequentially("jk")
    assert page.input_value("#words").count("jk") == 1
    assert page.inner_text("#summary") == "0 of 5 objects" and texts(page) == []


@pytest.mark.parametrize("device", [DESKTOP, PHONE])
def test_two_runs_are_listed_by_how_they_differ(show, device):
    second = [
        row("a", 0, "found", 0.6, 60.0, "a seat"),
        FIRST[1],
        FIRST[2]._replace(caption="a stool"),
        row("b", 1, "found", 0.7, 40.0, "a table"),
        FIRST[4],
    ]
    page = show({"one": FIRST, "two": second}, device=device)
    assert listed(page) == "a0 b1 b0 a1 c0" and page.inner_text("#summary") == "5 objects · 3 differing"
    assert page.locator(".selected .caption").all_inner_texts() == ["A red chair.", "A seat."]
    assert {"A", "B", "true"} <= set(texts(page))
    assert page.evaluate("document.documentElement.scrollWidth") == device["viewport"]["width"]
    page.select_option("#order", "B's gains first")
    assert listed(page) == "b1 a1 b0 c0 a0"
    page.get_by_text("A stool.").click()
    assert listed(page, ".selected") == "b0"
    page.select_option("#kind-0", "missed")
    page.select_option("#kind-1", "badly described")
    assert listed(page) == "b1"


def test_captions_without_boxes_are_shown_and_markup_stays_text(show):
    matched = ObjectEvidence(0, MARKUP, 0, "found", MARKUP, [MARKUP], {"cider": 12.0})
    page = show({MARKUP: [matched, matched._replace(object_id=7)]}, [MARKUP] * 5, [MARKUP])
    for selector in (
        "title",
        "#runs .label",
        "#notes li",
        "#list .label",
        ".place",
        ".caption",
        "#references li",
    ):
        assert page.text_content(selector).startswith(MARKUP)
    assert page.locator("img").count() == 0 and page.evaluate("window.injected") is None
    assert page.inner_text(".selected .score") == "CIDEr 12.0" and "true" in texts(page)
    page.keyboard.press("j")
    assert page.inner_text(".selected .label") == "no true box" and texts(page) == []
