// The 3D stage with its controls. A page opens a scene on it, says which objects to show, and hears of clicks.
//
// An object has 8 `corners`; a `number`, `label`, `figure` and `text` for its callout; a `color`, the `ink` that
// can be read on that colour, and perhaps `dashes` and `bold`. A true box has `corners` and a `label`.

const byId = (id) => document.getElementById(id);
const DATA = JSON.parse(byId("data").textContent);
const PICTURE = 3000; // pixels along the longer side of a saved picture, before it is cropped
const SURROUNDINGS = 2; // metres to each side of an object that the view flies to
const NEIGHBORHOOD = 0.8; // metres beyond the boxes that the view faces
const FLIGHT = matchMedia("(prefers-reduced-motion)").matches ? 0 : 300; // milliseconds

class Stage {
  camera = new Camera({});
  canvas = byId("overlay");
  view = { objects: [], selected: new Set(), hovered: null, truth: [] };

  // `onpick(object, add)` and `onhover(object)` get null where there is no object.
  constructor({ onpick, onhover } = {}) {
    const canvas = byId("surface"), gl = canvas.getContext("webgl2", { preserveDrawingBuffer: true });
    byId("no-webgl").hidden = Boolean(gl);
    this.surface = gl && new Surface(gl);
    canvas.addEventListener("webglcontextlost", (event) => event.preventDefault()); // so that it may return
    canvas.addEventListener("webglcontextrestored", () => ((this.surface = new Surface(gl)), this.redraw()));

    const objectAt = (event) => event && this.drawn?.objectAt([event.offsetX / this.zoom, event.offsetY / this.zoom]);
    listen(this.canvas, {
      move: (change) => this.look(change(this.camera)),
      point: (event) => onhover?.(objectAt(event) ?? null),
      click: (event) => onpick?.(objectAt(event) ?? null, event.shiftKey),
    });
    new ResizeObserver(() => this.refit()).observe(this.canvas);
    byId("cut").oninput = byId("show-truth").onchange = () => this.redraw();
    byId("show-callouts").onchange = () => this.refit();
    byId("reset").onclick = () => this.reset();
    byId("save").onclick = () => this.save();
  }

  // Put a scene of `viewer.scene_data` on the stage, framed with the objects that are shown.
  open(scene) {
    this.scene = scene;
    this.mesh = triangulate(scene);
    byId("cut").value = scene.cut;
    byId("truth-switch").hidden = !scene.truth.length;
    this.reset();
  }

  // Change any of `objects` (best first), `selected` (a set of them), `hovered` and `truth`.
  show(view) {
    Object.assign(this.view, view);
    this.canvas.classList.toggle("pointing", Boolean(this.view.hovered));
    this.redraw();
  }

  // Bring some objects into view, clear of the callouts and large enough to see. A nudge is tried first.
  reveal(objects) {
    const points = objects.flatMap((object) => object.corners), { free } = this.overlay(), from = this.camera;
    const reach = Math.min(SURROUNDINGS / this.scene.metres, 0.15), [x, y, z] = mix(...bounds(points), 0.5);
    const around = SQUARE.map(([a, b]) => [x + a * reach, y + b * reach, z]);
    const to = from.nudged(points, free, this.size) ?? from.framing([...points, ...around], free, this.size);
    const start = performance.now();
    const fly = () => {
      const share = FLIGHT ? Math.min((performance.now() - start) / FLIGHT, 1) : 1;
      this.look(from.towards(to, share * (2 - share)));
      if (share < 1) this.flight = requestAnimationFrame(fly);
    };
    fly();
  }

  // Look at all objects that are shown from the middle of the scan, so that no outer wall is in the way.
  face() {
    const points = this.view.objects.flatMap((object) => object.corners);
    if (!points.length) return this.reset();
    const [low, high] = bounds(points), [x, y, z] = mix(low, high, 0.5), camera = new Camera({ yaw: Math.atan2(-x, y) });
    if (z > this.top) byId("cut").value = Math.min(high[2] / this.scene.extent[2] + 0.55, 0.95); // and under a ceiling
    const reach = NEIGHBORHOOD / this.scene.metres;
    const around = points.flatMap(([x, y, z]) => SQUARE.map(([a, b]) => [x + a * reach, y + b * reach, z]));
    this.settle(camera.framing(around, this.overlay().free, this.size), this.face);
  }

  // From above and across the scan's long side, as near as shows all of it but its strays.
  reset() {
    const { extent } = this.scene, { positions } = this.mesh, { free } = this.overlay();
    const points = this.view.objects.flatMap((object) => object.corners);
    for (let at = 0; at < positions.length; at += 12 * Math.ceil(positions.length / 36000)) {
      const [x, y, z] = extent.map((length, i) => clamp(positions[at + i], -length / 2, length / 2));
      points.push([x, y, Math.min(z, this.top)]);
    }
    const wide = free[1][0] - free[0][0] >= 0.8 * (free[1][1] - free[0][1]);
    const camera = new Camera({ yaw: (extent[0] >= extent[1]) === wide ? 0.3 : 0.3 + Math.PI / 2 });
    this.settle(points.length > 1 ? camera.framing(points, free, this.size) : camera, this.reset);
  }

  // Take a view that the method `again` fits to a changed stage, for as long as the user has not moved it.
  settle(camera, again) {
    this.home = { camera, again };
    this.look(camera);
  }

  refit() {
    if (this.camera === this.home?.camera) this.home.again.call(this);
    else this.redraw();
  }

  look(camera) {
    cancelAnimationFrame(this.flight);
    this.camera = camera;
    this.redraw();
  }

  // On a large screen the marks grow with the stage, so that a saved picture's text stays legible in print.
  get zoom() {
    return clamp(Math.min(this.canvas.clientWidth / 1050, this.canvas.clientHeight / 700), 1, 1.5);
  }

  get size() {
    return [this.canvas.clientWidth, this.canvas.clientHeight].map((length) => Math.max(length, 1) / this.zoom);
  }

  get top() {
    const cut = byId("cut").valueAsNumber;
    return cut < 1 ? (cut - 0.5) * this.scene.extent[2] : 9;
  }

  overlay(context = this.canvas.getContext("2d"), print = false) {
    const truth = byId("show-truth").checked ? this.view.truth : [];
    return new Overlay(context, this.size, { ...this.view, print, truth, callouts: byId("show-callouts").checked });
  }

  // Size a canvas at `scale` times the stage, draw the surface to match, and return the canvas's context.
  prepare(canvas, scale) {
    const pixels = this.size.map((length) => Math.round(length * scale)), context = canvas.getContext("2d");
    this.surface?.draw(this.mesh, this.camera, this.top, pixels);
    resize(canvas, pixels);
    context.setTransform(scale, 0, 0, scale, 0, 0);
    context.clearRect(0, 0, ...this.size.map((length) => length + 1));
    return context;
  }

  redraw() {
    cancelAnimationFrame(this.frame);
    this.frame = requestAnimationFrame(() => {
      if (!this.scene) return;
      this.drawn = this.overlay(this.prepare(this.canvas, this.zoom * Math.min(devicePixelRatio, 2)));
      this.drawn.draw(this.camera);
      const called = this.drawn.lines.size, chosen = this.view.selected.size;
      byId("crowded").value = called && called < chosen ? `Callouts fit for the last ${called} of ${chosen} selected.` : "";
      byId("cut-value").value = `${Math.round(100 * byId("cut").value)}%`;
    });
  }

  // Download the view as a PNG on white, without margins.
  save() {
    const context = this.prepare(document.createElement("canvas"), PICTURE / Math.max(...this.size));
    context.fillStyle = "#fff";
    context.fillRect(0, 0, PICTURE, PICTURE);
    context.drawImage(byId("surface"), 0, 0, ...this.size);
    this.overlay(context, true).draw(this.camera);
    const download = `${this.scene.name}.png`;
    cropped(context).toBlob((blob) => {
      Object.assign(document.createElement("a"), { href: URL.createObjectURL(blob), download }).click();
    });
    this.redraw();
  }
}

// A canvas with the part of a drawing that is not white.
function cropped(context) {
  const { width, height } = context.canvas, margin = 8;
  const pixels = new Int32Array(context.getImageData(0, 0, width, height).data.buffer), ends = [];
  for (let y = 0; y < height; y++) {
    const row = pixels.subarray(y * width, (y + 1) * width), inked = (pixel) => pixel !== -1;
    const first = row.findIndex(inked);
    if (first >= 0) ends.push([first, y], [row.findLastIndex(inked), y]);
  }
  if (!ends.length) return context.canvas;
  const [low, high] = bounds(ends), canvas = document.createElement("canvas");
  const [left, top] = low.map((value) => Math.max(value - margin, 0));
  resize(canvas, [Math.min(high[0] + margin, width) - left, Math.min(high[1] + margin, height) - top]);
  canvas.getContext("2d").drawImage(context.canvas, -left, -top);
  return canvas;
}
