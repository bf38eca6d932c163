from dataclasses import astuple, replace
from io import BytesIO
from itertools import combinations

import numpy as np
import pytest
from PIL import Image, ImageColor
from tests.viz.samples import MARKUP, crowd, two_boxes
from tests.viz.screen import (
    DESKTOP,
    PHONE,
    SMALL,
    drag,
    lid,
    picture,
    place,
    settle,
    surface,
    texts,
    touch,
    written,
)

from densecap3d import viz
from densecap3d.structures.classes import CLASSES
from densecap3d.structures.scan import Objects, Scan
from densecap3d.viz.colors import USUAL


@pytest.fixture
def show(visit, tmp_path):
    def show(*descriptions, **options):
        viz.write_page(tmp_path / "x.html", descriptions or [two_boxes()])
        return visit(tmp_path / "x.html", **options)

    return show


def listed(page, rows="li:visible"):
    return [int(number) for number in page.locator(f"#list {rows} .number").all_inner_texts()]


def between(page):
    """From the first number on the stage to the second."""
    return place(page, "2") - place(page, "1")


def test_boxes_callouts_and_captions_select_each_other(show):
    page = show()
    assert page.locator("#picker").is_hidden()
    page.mouse.click(*place(page, "A blue table."))
    assert listed(page, ".selected") == [2] and "A red chair." not in texts(page)
    page.mouse.click(*place(page, "A blue table."))
    assert listed(page, ".selected") == [2]
    page.get_by_text("A red chair.").click()
    assert listed(page, ".selected") == [1] and "A blue table." not in texts(page)
    page.keyboard.press("Escape")
    page.click("#reset")
    page.mouse.click(*np.argwhere(lid(surface(page), "blue")).mean(0)[::-1])
    assert listed(page, ".selected") == [2]
    page.mouse.click(5, 300)
    assert listed(page, ".selected") == []


def test_the_mouse_turns_pans_and_never_goes_under_the_floor(show):
    page = show()
    home = between(page)
    drag(page, (100, 300), (160, 300))
    assert abs(between(page) - home).max() > 20 and listed(page, ".selected") == []
    pixels = surface(page)
    for number, color in ("1", "red"), ("2", "blue"):  # the numbers have turned with the lids
        x, y = place(page, number).astype(int)
        assert lid(pixels, color)[y, x]

    page.click("#reset")
    before = place(page, "1")
    drag(page, (100, 300), (140, 300), button="right")
    assert place(page, "1") - before == pytest.approx([40, 0], abs=8)

    page.click("#reset")
    drag(page, (300, 500), (300, 5))
    assert between(page)[1] > 0  # from below, the far box would be the lower one
    assert lid(surface(page), "blue").any()
    page.fill("#cut", "0.4")
    assert not lid(surface(page), "blue").any()


def test_the_keyboard_alone_works_the_page(show):
    page = show()
    page.context.grant_permissions(["clipboard-read"])
    page.evaluate(
        "cancelled = []; addEventListener('keydown', (e) => e.defaultPrevented && cancelled.push(e.key))"
    )
    press, home = page.keyboard.press, between(page)
    press("Tab")
    assert page.locator("#keys").is_visible()
    for key in ("Control+f", "Control+c", "Control+=", "Control+0", "Enter"):
        press(key)
    assert page.evaluate("cancelled") == []
    press("+")
    assert between(page) == pytest.approx(1.25 * home, rel=0.1)
    press("-")
    press("ArrowLeft")
    assert abs(between(page) - home).max() > 20

    for control in ("cut", "show-callouts", "show-truth", "reset", "save", "class", "words", "score"):
        press("Tab")
        assert page.evaluate("document.activeElement.id") == control
        if control == "reset":
            press("Enter")
            assert between(page) == pytest.approx(home)
    for key in ("Tab", "ArrowDown", "Enter", "ArrowUp", "Shift+Enter", "Control+c"):
        press(key)
    assert page.locator("[aria-pressed=true]").count() == 2
    assert page.evaluate("navigator.clipboard.readText()") == "A blue table.\nA red chair."
    press("Escape")
    assert listed(page, ".selected") == []

    box = page.get_by_text("A red chair.").bounding_box()
    drag(page, (box["x"] + 30, box["y"] + 10), (box["x"] + 200, box["y"] + 10))
    press("Control+c")
    assert (
        page.evaluate("navigator.clipboard.readText()") == "A red chair." and listed(page, ".selected") == []
    )


def test_filters_narrow_the_list_and_the_scene_alike(show):
    many = crowd(12)
    many.objects[2] = replace(many[2], caption="一 盏 台 灯 在 桌 上")
    page = show(many)

    def shown():
        assert {int(text) for text in texts(page) if text.isdigit()} == set(listed(page))
        return listed(page)

    assert page.locator("#list .score").all_inner_texts()[:3] == ["1.00", "1.00", "0.99"]
    page.locator("#score").press("End")
    assert shown() == [1, 2] and page.inner_text("#summary").startswith("2 of 12 objects")
    page.locator("#score").press("Home")
    page.locator("#words").press_sequentially("RED")
    assert shown() == [2, 4, 6, 8, 10, 12]
    page.select_option("#class", "chair")
    assert shown() == [4, 10]
    page.fill("#words", "window, item9")
    assert shown() == [10]
    page.select_option("#class", "")
    page.fill("#words", "台灯")
    assert shown() == [3]
    page.fill("#words", "chairs")
    assert shown() == [1, 4, 7, 10]
    colors = page.eval_on_selector_all(
        "#list .number", "(all) => all.map((n) => getComputedStyle(n).backgroundColor)"
    )
    assert len(set(colors)) == 3 and colors == colors[:3] * 4


def test_a_filter_brings_its_matches_into_view_and_the_keys_their_captions(show):
    page = show(crowd(12), device=SMALL)
    page.uncheck("#show-callouts")
    for _ in range(8):
        page.press("#overlay", "+")
    assert not {"3", "6", "9", "12"} <= set(texts(page))
    page.select_option("#class", "lamp")
    assert set(texts(page)) == {"3", "6", "9", "12"}

    page.select_option("#class", "")
    page.press("#score", "Tab")
    for row in range(1, 7):
        page.keyboard.press("ArrowDown")
        caption = page.locator("#list .caption").nth(row).bounding_box()
        assert caption["y"] + caption["height"] <= SMALL["viewport"]["height"]
    page.keyboard.press("Shift+Tab")
    assert page.evaluate("document.activeElement.id") == "score"
    page.keyboard.press("Tab")
    assert page.inner_text(":focus .number") == "7"


def test_the_callout_of_a_selected_object_stays_however_near_it_comes(show):
    page = show(device=SMALL)
    page.get_by_text("A red chair.").click()
    for presses in (6, 8):  # until its lid is off the stage, and until the camera is in its box
        for _ in range(presses):
            page.press("#overlay", "+")
        assert "A red chair." in texts(page)
    page.evaluate("stage.surface = null")  # which is slow to draw at this size
    picture(page)
    assert "A red chair." in texts(page, "picture")


def test_the_controls_agree_with_the_page_after_back(show):
    page = show(two_boxes(), two_boxes("other", ("one", "two")))
    page.select_option("#picker", index=1)
    page.select_option("#class", "table")
    page.fill("#words", "two")
    page.fill("#score", "0.3")
    page.uncheck("#show-callouts")
    page.goto("about:blank")
    page.go_back()
    settle(page)
    assert page.title() == page.text_content("#picker option:checked")
    assert float(page.inner_text("#score-value")) == float(page.input_value("#score"))
    assert listed(page) == ([2] if page.input_value("#words") or page.input_value("#class") else [1, 2])
    assert page.is_checked("#show-callouts") == ("table" in texts(page))


@pytest.mark.parametrize("device, motion", [(DESKTOP, "no-preference"), (PHONE, "reduce")])
def test_a_chosen_object_comes_into_view_and_out_from_under_its_callout(show, device, motion):
    page = show(two_boxes(captions=("a red chair " * 12, "a blue table")), device=device, motion=motion)
    page.mouse.move(*place(page, "2"))
    for _ in range(6):
        page.mouse.wheel(0, -150)
    assert not lid(surface(page), "red").any()
    row = page.locator("#list .caption").first
    row.tap() if device is PHONE else row.click()
    page.wait_for_timeout(0 if motion == "reduce" else 350)
    red = lid(surface(page), "red")
    callout = max(box[3] for text, box, _ in written(page) if "red" in text)
    assert red.sum() > 100 and not red[: int(callout) + 10].any()
    assert not (red[-1].any() or red[:, 0].any() or red[:, -1].any())


def test_two_fingers_zoom_and_one_turns_on_a_phone(show):
    page = show(crowd(), crowd(), two_boxes(), device=PHONE)
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    for control in ("#save", "#words", "#list li:first-child .label"):
        box = page.locator(control).bounding_box()
        assert box["x"] + box["width"] <= 390 and box["y"] + box["height"] <= 780
    page.locator("#list li").last.tap()
    page.select_option("#picker", index=1)
    assert page.locator("#picker").bounding_box()["y"] > page.locator("aside").bounding_box()["y"]

    page.select_option("#picker", index=2)
    home = between(page)
    touch(page, *([(195 - gap, 230), (195 + gap, 230)] for gap in (50, 60, 70)))
    assert between(page) == pytest.approx(1.4 * home, rel=0.1)
    assert page.evaluate("visualViewport.scale") == 1 and listed(page, ".selected") == []
    page.tap("#reset")
    touch(page, [(100, 230)], [(120, 230)], [(150, 230)])
    assert abs(between(page) - home).max() > 20


def test_true_boxes_are_named_clear_of_the_numbers(show):
    room = two_boxes()
    twice = Objects(*(np.repeat(column, 2, 0) for column in astuple(room.scan.objects)))
    page = show(replace(room, scan=replace(room.scan, objects=twice)))
    page.uncheck("#show-callouts")
    assert texts(page) == ["1", "2"]
    page.check("#show-truth")
    assert set(texts(page)) == {"1", "2", "chair", "table"}
    for (_, a, _), (_, b, _) in combinations(written(page), 2):
        assert a[2] < b[0] or b[2] < a[0] or a[3] + 8 < b[1] or b[3] + 8 < a[1]
    page.select_option("#class", "table")
    assert set(texts(page)) == {"2", "table"}


def test_true_boxes_have_their_own_names_and_stay_with_the_objects_that_a_word_finds(show):
    room = two_boxes()
    others = replace(room.scan.objects, label=np.full(2, CLASSES.index("others")))
    scan = replace(room.scan, objects=others, object_names={0: "trash can"})
    page = show(replace(room, scan=scan, objects=[replace(room[0], label="others"), room[1]]), device=SMALL)
    page.uncheck("#show-callouts")
    page.check("#show-truth")
    assert {"trash can", "others"} <= set(texts(page))
    page.fill("#words", "red")
    assert set(texts(page)) == {"1", "trash can"}

    page.get_by_text("A red chair.").click()
    settle(page)
    stage = page.screenshot(clip=page.locator("#stage").bounding_box(), style="#surface { opacity: 0 }")
    saturation = np.array(Image.open(BytesIO(stage)).convert("HSV"))[..., 1]
    assert (saturation > 200).sum() > 500  # the selected "others" is no grey box on a grey scan


def test_many_selected_keep_whole_words_and_another_scan_starts_at_its_top(show):
    page = show(crowd(), crowd())
    page.locator("#list button").first.focus()
    for _ in range(16):
        page.keyboard.press("Shift+Enter")
        page.keyboard.press("ArrowDown")
    assert len(listed(page, ".selected")) == 16
    assert all(crowd()[k].sentence in " ".join(texts(page)) for k in range(12, 16))
    assert not any(squeezed for _, _, squeezed in written(page))
    assert "last 4 of 16" in page.inner_text("#crowded")
    assert page.evaluate("list.scrollTop") > 0
    page.select_option("#picker", index=1)
    assert page.evaluate("list.scrollTop") == 0 and listed(page, ".selected") == []


def test_the_saved_picture_holds_the_view_and_its_callout(show):
    page = show()
    page.get_by_text("A blue table.").click()
    on_screen = surface(page)
    filename, pixels = picture(page)
    assert filename == "room.png"
    assert pixels.shape[1] > 1800 and texts(page, "picture") == ["2", "2", "table", "0.40", "A blue table."]

    def like(color):
        return (abs(pixels - np.int16(ImageColor.getrgb(color))) < 10).all(2)

    inked = (pixels < 255).any(2)
    assert inked[:12].any() and inked[-12:].any() and inked[:, :12].any() and inked[:, -12:].any()
    blue, box, letters = lid(pixels, "blue"), like(USUAL["table"]), like("#1c2430")
    assert blue.sum() > 5000 and not like(USUAL["chair"]).any()  # the scan, without the other box
    own_color = np.median(on_screen[lid(on_screen, "blue")], axis=0)
    assert np.median(pixels[blue], axis=0) == pytest.approx(own_color, abs=2)  # and not tinted by its box
    assert box[:12].any() and box[-len(box) // 2 :].any()  # the callout's edge, and its box
    assert letters[:300].sum() > 2000 and not letters[300:].any()


def test_notes_and_other_scans_are_shown_and_markup_stays_text(show):
    marked = replace(two_boxes(MARKUP, (MARKUP, "x")), assumed="y is up")
    marked.objects[0] = replace(marked[0], label=MARKUP)
    object.__setattr__(marked, "notes", [MARKUP])
    bare = replace(two_boxes(captions=(None, None)), scan=Scan("bare", two_boxes().scan.xyz))
    page = show(marked, bare, replace(bare, objects=[]), replace(bare, scan=Scan("void", np.zeros((0, 3)))))
    for selector in ("title", "#picker option", "#list .label"):
        assert page.text_content(selector) == MARKUP
    assert page.text_content("#list .caption") == f"{MARKUP}."
    assert page.locator("#notes li").all_text_contents() == ["Assumed: y is up.", MARKUP]
    assert page.locator("img").count() == 0 and page.evaluate("window.injected") is None

    page.select_option("#picker", index=1)
    assert page.locator("#list .label").all_inner_texts() == ["chair", "table"]
    assert page.locator(".caption, #notes li").count() == 0 and page.locator("#truth-switch").is_hidden()
    page.select_option("#picker", index=2)
    assert page.inner_text("#summary") == "No objects · 1,400 points" and texts(page) == []
    page.select_option("#picker", index=3)
    assert "chair" in texts(page)


def test_the_notebook_frame_holds_the_page_and_may_save(visit, tmp_path):
    frame = viz.notebook_html(two_boxes(MARKUP, (MARKUP, "x")))
    (tmp_path / "x.html").write_text(f'<meta charset="utf-8">{frame}', encoding="utf-8")
    page = visit(tmp_path / "x.html")
    inner = page.frames[-1]
    assert inner.text_content("#name") == MARKUP and inner.text_content("#list .caption") == f"{MARKUP}."
    with page.expect_download() as download:
        inner.click("#save")
    assert Image.open(download.value.path()).width > 1800
