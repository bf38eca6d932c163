"""Ways to see what a person would see on a page's stage, and to handle it as they would."""

from io import BytesIO

import numpy as np
from PIL import Image

DESKTOP = {"viewport": {"width": 900, "height": 600}}
SMALL = {"viewport": {"width": 660, "height": 440}}
PHONE = {"viewport": {"width": 390, "height": 780}, "has_touch": True, "is_mobile": True}

# Notes each text that is written on a canvas, with its rectangle, until that canvas is wiped.
SPY = """{
  const canvas = CanvasRenderingContext2D.prototype, { fillText, clearRect } = canvas;
  window.written = {};
  canvas.clearRect = function (...area) {
    written[this.canvas.id || "picture"] = [];
    clearRect.apply(this, area);
  };
  canvas.fillText = function (text, x, y, most) {
    const size = this.measureText(text), scale = this.getTransform().a;
    const box = [x - size.actualBoundingBoxLeft, y - 5, x + size.actualBoundingBoxRight, y + 5];
    const squeezed = size.width > most;
    written[this.canvas.id || "picture"].push([String(text), box.map((value) => value * scale), squeezed]);
    fillText.call(this, text, x, y, most);
  };
}"""

# Without a GPU, smoothing edges takes most of a frame's time.
NO_SMOOTHING = """{
  const { getContext } = HTMLCanvasElement.prototype;
  HTMLCanvasElement.prototype.getContext = function (kind, options) {
    return getContext.call(this, kind, { ...options, antialias: false });
  };
}"""


def settle(page):
    page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")


def written(page, canvas="overlay"):
    """Each text on the stage or in the "picture", its (left, top, right, bottom), and if it was squeezed."""
    settle(page)
    return page.evaluate("(canvas) => written[canvas]", canvas)


def texts(page, canvas="overlay"):
    return [text for text, _, _ in written(page, canvas)]


def place(page, text):
    """The middle of a text on the stage. A number is written on its box before it is in its callout."""
    box = next(box for own, box, _ in written(page) if own.split()[0] == text or own == text)
    return np.reshape(box, (2, 2)).mean(0)


def surface(page):
    """The stage's pixels without boxes and callouts."""
    settle(page)
    shot = page.screenshot(clip=page.locator("#stage").bounding_box(), style="#overlay { opacity: 0 }")
    return np.array(Image.open(BytesIO(shot)).convert("RGB"), int)


def picture(page):
    """The name and the pixels of the picture that Save picture gives."""
    with page.expect_download() as download:
        page.click("#save")
    pixels = np.array(Image.open(download.value.path()).convert("RGB"), np.int16)
    return download.value.suggested_filename, pixels


def lid(pixels, color):
    """Which pixels show the "red" or the "blue" lid of `two_boxes`."""
    channel = {"red": 0, "blue": 2}[color]
    return (pixels[..., channel] > 150) & (np.delete(pixels, channel, -1).max(-1) < 28)


def drag(page, start, end, **button):
    page.mouse.move(*start)
    page.mouse.down(**button)
    page.mouse.move(*end, steps=2)
    page.mouse.up(**button)


def touch(page, *moments):
    """Put fingers down at the first list of pixels, move them through the others, and lift them."""
    session = page.context.new_cdp_session(page)
    for step, fingers in enumerate([*moments, []]):
        kind = "touchStart" if step == 0 else "touchMove" if fingers else "touchEnd"
        points = [{"x": x, "y": y, "id": finger} for finger, (x, y) in enumerate(fingers)]
        session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
