// The 3D stage with its controls. A page opens a scene on it, says which objects to show, and hears of clicks.
//
// An object has 8 `corners`; a `number`, `label`, `figure` and `text` for its callout; a `color`, the `ink` that
// can be read on that colour, and perhaps the `dashes` and `weight` of its line. A true box has `corners` and a `name`.

const byId = (id) => document.getElementById(id);
const DATA = JSON.parse(byId("data").textContent);
const PICTURE = 3000; // pixels along the longer side of a saved picture, before it is cropped
const FLIGHT = matchMedia("(prefers-reduced-motion)").matches ? 0 : 300; // milliseconds

const cornersOf = (objects) => [...objects].flatMap((object) => object.corners);

class Stage {
  camera = new Camera({});
  canvas = byId("overlay");
  view = { objects: [], selected: new Set(), hovered: null, truth: [], chosen: [], legend: [] };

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
    if (scene !== this.scene) {
      this.scene = scene;
      this.mesh = triangulate(scene);
      byId("cut").value = scene.cut;
      byId("truth-switch").hidden = !scene.truth.length;
    }
    this.reset();
  }

  // Change any of:
  //   `objects`, best first, with the set of those that are `selected` and the one that is `hovered`;
  //   `truth`, the true boxes;
  //   `chosen`, the boxes that nothing may hide;
  //   `legend` and `filename`, the sentences under a saved picture, and its name if not the scene's.
  show(view) {
    Object.assign(this.view, view);
    this.canvas.classList.toggle("pointing", Boolean(this.view.hovered));
    this.redraw();
  }

  // Look at the chosen objects, or else at the whole scan. A changed stage is fitted anew until the user moves.
  reset() {
    this.home = this.sight ? this.closeUp(this.sight.clearestSide(this.mesh, this.top)) : this.overview();
    this.look(this.home);
  }

  refit() {
    if (this.camera === this.home) this.reset();
    else this.redraw();
  }

  // Fly to the chosen objects. If they are seen well from here, a nudge may do.
  reveal() {
    const side = this.sight.clearestSide(this.mesh, this.top, this.camera);
    const nudged = side === this.camera && side.nudged(cornersOf(this.view.selected), this.overlay().free, this.size);
    this.flyTo(nudged || this.closeUp(side));
  }

  // Fly back to where all objects that are shown are on the stage, unless they are already.
  revealAll() {
    const corners = cornersOf(this.view.objects);
    if (!corners.length) return;
    const span = this.camera.span(corners, this.size);
    if (span?.every((pixel) => inside(pixel, this.overlay().free))) return;
    this.flyTo(this.overview(this.camera));
  }

  // From the same side as `camera`, the selected boxes and their surroundings, clear of the callouts.
  closeUp(camera) {
    const points = [...cornersOf(this.view.selected), ...this.sight.surroundings];
    return camera.framing(points, this.overlay().free, this.size);
  }

  // All of the scan but its strays, from the same side as `camera`, or else from above and across its long side.
  overview(camera) {
    const { extent } = this.scene, { positions } = this.mesh, { free } = this.overlay();
    const points = cornersOf(this.view.objects);
    const step = PATCH_FLOATS * Math.ceil(positions.length / PATCH_FLOATS / 3000);
    for (let at = 0; at < positions.length; at += step) {
      const [x, y, z] = extent.map((length, i) => clamp(positions[at + i], -length / 2, length / 2));
      points.push([x, y, Math.min(z, this.top)]);
    }
    const wide = free[1][0] - free[0][0] >= 0.8 * (free[1][1] - free[0][1]);
    camera ??= new Camera({ yaw: (extent[0] >= extent[1]) === wide ? 0.3 : 0.3 + Math.PI / 2 });
    return points.length > 1 ? camera.framing(points, free, this.size) : camera;
  }

  flyTo(goal) {
    const from = this.camera, start = performance.now();
    const fly = () => {
      const share = FLIGHT ? Math.min((performance.now() - start) / FLIGHT, 1) : 1;
      this.look(from.towards(goal, share * (2 - share)));
      if (share < 1) this.flight = requestAnimationFrame(fly);
    };
    fly();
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
    return cut < 1 ? (cut - 0.5) * this.scene.extent[2] : SKY;
  }

  get sight() {
    return this.view.chosen.length ? new Sight(this.view.chosen, this.scene.metres) : null;
  }

  get openings() {
    return this.sight?.openings ?? [];
  }

  overlay(context = this.canvas.getContext("2d"), print = false) {
    const truth = byId("show-truth").checked ? this.view.truth : [];
    return new Overlay(context, this.size, { ...this.view, print, truth, callouts: byId("show-callouts").checked });
  }

  // Draw the surface at `scale` times the stage's size, and return the context of `canvas`, sized to match and
  // with a `footer` of so many pixels.
  prepare(canvas, scale, footer = 0) {
    const [width, height] = this.size.map((length) => Math.round(length * scale));
    const context = canvas.getContext("2d");
    this.surface?.draw(this.mesh, this.camera, this.top, this.openings, [width, height]);
    resize(canvas, [width, height + Math.round(footer * scale)]);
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

  // Download the view and its legend as a PNG on white, without margins.
  save() {
    const [width, height] = this.size;
    const legend = this.view.legend.flatMap((sentence) => this.overlay().wrap(sentence, width - 2 * GAP));
    const footer = legend.length && LINE * (legend.length + 1);
    const context = this.prepare(document.createElement("canvas"), PICTURE / Math.max(width, height), footer);
    const overlay = this.overlay(context, true);
    const whiten = () => Object.assign(context, { fillStyle: "#fff", globalAlpha: 1 });
    whiten().fillRect(0, 0, width + 1, height + 1);
    context.drawImage(byId("surface"), 0, 0, width, height);
    overlay.draw(this.camera);
    whiten().fillRect(0, height, width + 1, footer + 1); // boxes may reach below the view
    legend.forEach((line, i) => overlay.write(line, [GAP, height + LINE * (i + 1)], "15px", INK, "left"));
    const download = `${this.view.filename ?? this.scene.name}.png`;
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
