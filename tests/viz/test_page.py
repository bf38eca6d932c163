import json
import re
import shutil
from base64 import b64decode
from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from tests.viz.samples import two_boxes

from densecap3d import InputError, viz
from densecap3d.structures.scan import Scan
from densecap3d.viz.page import SCAN_POINTS

MARKUP = "</script><img src=x onerror=\"window.injected=1\"><!--<script> $plotly &amp; 'é'"
FLAGS = [
    *("--disable-gpu", "--enable-unsafe-swiftshader", "--disable-quic", "--no-first-run"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
]


def stored(path, description):
    """A scan as the page holds it, with the centres of its patches."""
    viz.write_page(path, [description])
    (scan,) = json.loads(re.search(r'application/json">(.*?)</script>', path.read_text(encoding="utf-8"))[1])
    return scan, np.frombuffer(b64decode(scan["patches"]), "<i2").reshape(-1, 9)[:, :3] / scan["unit"]


@pytest.mark.parametrize("up", [*np.eye(3), *-np.eye(3)])
def test_boxes_stay_on_their_points_in_any_frame(up, tmp_path):
    home, yaw, origin = two_boxes(), 0.5, np.array([4e8, -5e9, 3e5])
    upright = Rotation.align_vectors(up, [0, 0, 1])[0].as_matrix().round()
    turn = Rotation.from_rotvec(yaw * up).as_matrix() @ upright * 1000
    objects = [
        replace(o, center=tuple(turn @ o.center + origin), size=tuple(1000 * abs(upright) @ o.size), yaw=yaw)
        for o in home.objects
    ]
    scan = Scan("far", home.scan.xyz @ turn.T + origin)
    shown, centers = stored(tmp_path / "x.html", replace(home, scan=scan, objects=objects, up=up))
    for found, top in zip(shown["objects"], centers[1000:].reshape(2, 200, 3), strict=True):
        corners = np.array(found["corners"])
        inside = (top - corners[0]) @ np.linalg.inv(corners[[4, 2, 1]] - corners[0])
        assert inside.min() > -0.06 and inside.max() < 1.06
        assert np.sort(np.ptp(inside, axis=0))[1] > 0.85
        assert top[:, 2].mean() == pytest.approx(corners[:, 2].max(), abs=1e-3)


def test_a_huge_scan_is_thinned_and_opened_below_its_ceiling(tmp_path):
    xyz = np.random.default_rng(0).uniform(0, 6, (2_000_000, 3)).astype(np.float32)
    xyz[:, 2], xyz[::100] = 2.5 * (xyz[:, 2] > 3), np.nan
    shown, centers = stored(tmp_path / "x.html", replace(two_boxes(), scan=Scan("hall", xyz)))
    assert 0.98 * SCAN_POINTS < len(centers) <= SCAN_POINTS
    assert shown["cut"] < 1 == stored(tmp_path / "x.html", two_boxes())[0]["cut"]


@pytest.mark.parametrize("count", [0, 1, 40])
def test_degenerate_scans_are_written(count, tmp_path):
    scan = Scan("dot", np.ones((count, 3)), normals=np.zeros((count, 3)))
    assert len(stored(tmp_path / "x.html", replace(two_boxes(), scan=scan))[1]) == count


def test_a_failure_keeps_the_earlier_page(tmp_path):
    (path := tmp_path / "x.html").write_text("earlier")
    with pytest.raises(InputError, match=r"x\.html"):
        viz.write_page(path, [])
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=FLAGS)


@pytest.fixture
def visit(browser):
    """Opens a file, and fails the test if that raised an error or asked for anything else."""
    context = browser.new_context(viewport={"width": 1000, "height": 640}, offline=True)
    page, events, opened = context.new_page(), [], []
    page.on("request", lambda request: events.append(request.url))
    page.on("pageerror", events.append)
    page.on("console", lambda message: message.type == "error" and events.append(message.text))  # CSP too

    def visit(path):
        opened.append(path.as_uri())
        page.goto(path.as_uri())
        page.frames[-1].wait_for_selector("#boxes .front[d]")
        return page

    yield visit
    context.close()
    assert events == opened


def middle(page, selector):
    box = page.locator(selector).bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def color_under(page, x, y):
    """The colour of one pixel of a screenshot."""
    script = """async (bytes) => {
        const context = new OffscreenCanvas(1, 1).getContext("2d");
        context.drawImage(await createImageBitmap(new Blob([new Uint8Array(bytes)])), 0, 0);
        return [...context.getImageData(0, 0, 1, 1).data];
    }"""
    shot = page.screenshot(clip={"x": x, "y": y, "width": 1, "height": 1}, style="#overlay { opacity: 0 }")
    return page.evaluate(script, list(shot))[:3]


def test_boxes_and_captions_are_linked_both_ways_and_filtered(visit, tmp_path):
    viz.write_page(tmp_path / "x.html", [two_boxes()])
    page = visit(tmp_path / "x.html")
    chair, table = "#boxes .box:last-child", "#boxes .box:first-child"
    assert page.locator("#picker").is_hidden()

    page.get_by_role("button", name="a blue table").click()
    assert "selected" in page.get_attribute(table, "class")
    assert page.locator(".callout .caption").all_inner_texts() == ["a blue table"]
    page.mouse.click(*middle(page, chair))
    assert page.locator("#list .selected .caption").all_inner_texts() == ["a red chair"]

    before = middle(page, chair)
    page.mouse.move(100, 320)
    page.mouse.down()
    page.mouse.move(220, 320, steps=3)
    page.mouse.up()
    page.wait_for_timeout(500)
    assert middle(page, chair) != before and page.locator("#list .selected").count() == 1
    for badge, channel in ("last", 0), ("first", 2):  # the numbers have turned with the red and blue lids
        color = color_under(page, *middle(page, f"#badges .badge:{badge}-child"))
        assert color[channel] > 150 and color[1] < 50

    page.fill("#score", "0.5")
    assert page.locator("#list li:visible .caption").all_inner_texts() == ["a red chair"]
    assert page.locator(table).is_hidden() and page.locator(chair).is_visible()
    assert page.inner_text("#summary").startswith("1 of 2 objects")
    assert page.locator("#true-boxes .box:visible").count() == 0
    page.check("#show-truth")
    assert page.locator("#true-boxes .box:visible").count() == 2


def test_the_picker_switches_scans_and_markup_stays_text(visit, tmp_path):
    bare = replace(two_boxes(captions=(None, None)), scan=Scan("bare", two_boxes().scan.xyz))
    viz.write_page(tmp_path / "x.html", [two_boxes(MARKUP, (MARKUP, "x")), bare, replace(bare, objects=[])])
    page = visit(tmp_path / "x.html")
    assert (
        page.title() == page.text_content("#picker option") == page.text_content("#list .caption") == MARKUP
    )
    assert page.locator("img").count() == 0 and page.evaluate("window.injected") is None

    page.select_option("#picker", index=1)
    assert page.locator("#list .label").all_inner_texts() == ["chair", "table"]
    assert page.locator(".caption").count() == 0 and page.locator("#truth-switch").is_hidden()
    page.select_option("#picker", index=2)
    assert page.inner_text("#summary") == "No objects · 1,400 points"


def test_the_notebook_frame_holds_the_page(visit, tmp_path):
    frame = viz.notebook_html(two_boxes(MARKUP, (MARKUP, "x")))
    (tmp_path / "x.html").write_text(f'<meta charset="utf-8">{frame}', encoding="utf-8")
    inner = visit(tmp_path / "x.html").frames[-1]
    assert inner.text_content("#name") == inner.text_content("#list .caption") == MARKUP
