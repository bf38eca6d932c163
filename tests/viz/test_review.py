import json
from io import BytesIO
from itertools import combinations

import numpy as np
import pytest
from PIL import Image, ImageColor
from tests.viz.samples import MARKUP, page_data, two_boxes
from tests.viz.screen import DESKTOP, PHONE, SMALL, drag, lid, picture, place, settle, surface, texts, written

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
    def show(runs, classes=CLASSES, notes=(), names=None, **options):
        write_review(
            tmp_path / "x.html", runs, lambda name: two_boxes(name).scan, classes, notes, names=names
        )
        return visit(tmp_path / "x.html", **options)

    return show


def listed(page, rows="li"):
    places = page.locator(f"#list > {rows} > button .place").all_text_contents()
    return " ".join(text.replace(", object ", "") for text in places)


def costs(page):
    """The summary's table, as the cells of each line by its heading."""
    rows = page.locator("#costs :is(tbody, tfoot) tr").all_inner_texts()
    lines = [row.replace("\N{MINUS SIGN}", "-").split("\t") for row in rows]
    return {heading: [float(cell) for cell in cells if cell] for heading, *cells in lines}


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
    results, table = json.loads((tmp_path / "s.json").read_text()), costs(page)
    lost = results["lost_cider"]
    assert table["Score"] == [round(results["cider@0.5"], 2)]
    assert table["Attainable"] == [round(lost["attainable"], 2)]
    assert table["missed"] == [1, -round(lost["missed"], 2)]
    assert table["badly described"][1] + table["found"][1] == pytest.approx(
        -lost["badly_described"], abs=0.02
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
    assert listed(page) == "c0 b1 b0 a1 a0" and "run" not in texts(page)
    filename, pixels = picture(page)
    assert lid(pixels, "red").sum() > 5000
    legend = " ".join(texts(page, "picture"))
    assert (
        filename == "c-0.png"
        and "c, object 0: chair run: missed · IoU 0.00 · CIDEr 0.0. No box touches it" in legend
    )
    for key, chosen, color in ("k", "c0", "red"), ("ArrowDown", "b1", "blue"), ("j", "b0", "red"):
        page.keyboard.press(key)
        assert listed(page, ".selected") == chosen and lid(surface(page), color).sum() > 1000
        assert page.inner_text("#references li") == f"A {color} thing."
    assert page.inner_text(".selected .about") == "Box: sofa · objectness 0.90 · CIDEr@0.25 33.0"
    for (_, a, _), (_, b, _) in combinations(written(page), 2):  # the two boxes are the same
        assert a[2] < b[0] or b[2] < a[0] or a[3] + 6 < b[1] or b[3] + 6 < a[1]
    assert "A chair." in texts(page)

    home = place(page, "true")
    drag(page, (100, 400), (200, 400))
    assert place(page, "true") != pytest.approx(home, abs=5)
    page.click("#reset")
    assert place(page, "true") == pytest.approx(home)


def test_the_arrows_step_unless_tab_led_to_what_needs_them(show):
    page = show({"run": FIRST}, device=SMALL)
    drag(page, (100, 200), (150, 200))
    page.keyboard.press("ArrowDown")
    assert listed(page, ".selected") == "b1"
    page.click("#class")
    page.keyboard.press("Escape")
    page.keyboard.press("ArrowDown")
    assert listed(page, ".selected") == "b0" and page.input_value("#class") == ""
    page.keyboard.press("Tab")
    page.keyboard.press("ArrowDown")
    assert page.input_value("#order") == "Best first"


def test_the_address_holds_the_object_and_the_filters(show):
    page = show({"run": FIRST}, device=SMALL)

    def state():
        return listed(page), listed(page, ".selected"), page.input_value("#class"), page.input_value("#words")

    page.select_option("#class", "chair")
    page.fill("#words", "thing")
    page.keyboard.press("ArrowDown")
    assert state() == (second := ("c0 b0 a0", "b0", "chair", "thing"))
    page.get_by_text("a, object 0").click()
    page.reload()
    assert state() == ("c0 b0 a0", "a0", "chair", "thing")
    assert page.locator(".selected .label").bounding_box()["y"] < SMALL["viewport"]["height"] - 20
    page.go_back()
    assert state() == second
    page.evaluate("location.hash = 'scan=a&object=1&class=gone&order=gone'")
    settle(page)
    assert state() == ("c0 b1 b0 a1 a0", "a1", "", "")


def test_objects_have_their_names_and_are_found_by_them_first(show):
    rows = [row("a", 0, "found", 0.6, 0.0, "by a trash can"), row("a", 1, "found", 0.9, 90.0, "a bin")]
    rows += [rows[0]._replace(object_id=10, caption="object 1")]
    page = show({"run": rows}, names={("a", 1): "trash_can"}, device=SMALL)
    assert page.locator("#list .label").all_text_contents() == ["chair", "no true box", "trash can"]
    for words, found in ("trash can", "a1 a0"), ("a, object 1", "a1 a10"):
        page.fill("#words", words)
        assert listed(page) == found


@pytest.mark.parametrize(
    ("evidence", "reason"),
    [
        ({"predictions": None}, "given no caption"),
        ({"object_id": 7}, "no true box"),
        ({"predictions": 0, "iou": None}, "No box was found"),
        ({"iou": None}, "No box touches it, of the 2"),
        ({"iou": 0.1, "box_object_id": 0}, "overlaps it too little"),
        ({"box_object_id": 0}, "went to object 0 (stool)"),
        ({}, "did not assign"),
    ],
)
def test_a_miss_has_its_reason(tmp_path, evidence, reason):
    runs = {"run": [FIRST[3]._replace(**evidence)]}
    write_review(tmp_path / "x.html", runs, lambda _: ROOM, CLASSES, names={("b", 0): "stool"})
    (shown,) = page_data(tmp_path / "x.html")["scans"][0]["objects"]
    assert reason in shown["results"][0]["reason"]


def test_a_reference_that_was_cut_ends_in_an_ellipsis(tmp_path):
    prose = {
        "in front of the": "In front of the…",
        "red .   by": "Red. By…",
        "a red chair .": "A red chair.",
        "a red chair": "A red chair.",
    }
    runs = {"run": [FIRST[0]._replace(references=list(prose))]}
    write_review(tmp_path / "x.html", runs, lambda _: ROOM, CLASSES, cut=4)
    assert page_data(tmp_path / "x.html")["scans"][0]["objects"][0]["references"] == list(prose.values())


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
    assert costs(page)["missed"] == [2, -80] and costs(page)["badly described"] == [1, -36]
    page.select_option("#class", "table")
    counted = ["All outcomes", "missed (1)", "badly boxed (0)", "badly described (1)", "found (0)"]
    assert page.locator("#kind-0 option").all_text_contents() == counted and costs(page)["missed"] == [
        1,
        -100,
    ]
    page.select_option("#class", "")
    page.locator("#words").press_sequentially("red")
    for within, objects in {"all": "c0 b0 a1 a0", "references": "c0 b0 a0", "captions": "a1 a0"}.items():
        page.select_option("#within", within)
        assert listed(page) == objects
    assert costs(page)["Score"] == [85]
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
    assert {"one", "two", "true"} <= set(texts(page))
    assert page.locator(".selected .score").last.inner_text().startswith("same box")
    page.uncheck("#show-callouts")
    settle(page)
    pixels = np.array(Image.open(BytesIO(page.locator("#stage").screenshot())).convert("RGB"), int)
    pixels = pixels[int(place(page, "one")[1]) + 30 :]  # below the names
    for color in "#1a6fd4", "#c4500a":  # neither run's box is painted over
        assert (abs(pixels - ImageColor.getrgb(color)).max(-1) < 30).sum() > 100
    assert page.evaluate("document.documentElement.scrollWidth") == device["viewport"]["width"]
    page.select_option("#order", "two: gains first")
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
        "#costs .number",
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
