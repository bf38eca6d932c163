// Where the scan is seen from, and the gestures that change it. Positions are in a frame with z up, in which
// the scan is centred and has a diagonal of 1. A size is [width, height] in pixels.

const FOCAL = 1.6; // the focal length, in heights of the picture
const PITCH = [0.05, Math.PI / 2]; // radians above the horizon, so never from under the floor
const DISTANCE = [0.005, 12];

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const mix = (a, b, share) => (Array.isArray(a) ? a.map((v, i) => mix(v, b[i], share)) : a + (b - a) * share);
const dot = (a, b) => a.reduce((sum, value, i) => sum + value * b[i], 0);

// The lowest and the highest corner of the box around some points, in any number of dimensions.
function bounds(points) {
  return [Math.min, Math.max].map((pick) => points.reduce((end, point) => end.map((v, i) => pick(v, point[i]))));
}

const diagonal = ([low, high]) => Math.hypot(high[0] - low[0], high[1] - low[1]);
const inside = (point, [low, high]) => point.every((value, i) => low[i] <= value && value <= high[i]);

// A camera circles `target`, which it shows at `center`, given in shares of the picture. It never changes:
// each move returns a new one.
class Camera {
  constructor({ target = [0, 0, 0], yaw = 0, pitch = 0.92, distance = 2, center = [0.5, 0.5] }) {
    Object.assign(this, { target, yaw, center, pitch: clamp(pitch, ...PITCH), distance: clamp(distance, ...DISTANCE) });
    const [cy, sy, cp, sp] = [yaw, this.pitch].flatMap((angle) => [Math.cos(angle), Math.sin(angle)]);
    this.axes = [[cy, sy, 0], [-sy * sp, cy * sp, cp], [-sy * cp, cy * cp, -sp]]; // right, up and ahead
    this.eye = target.map((value, i) => value - this.distance * this.axes[2][i]);
  }

  with(changes) {
    return new Camera({ ...this, ...changes });
  }

  // The pixel of a position, or null behind the camera.
  project([px, py, pz], [width, height]) {
    const [ex, ey, ez] = this.eye;
    const [x, y, depth] = this.axes.map(([a, b, c]) => a * (px - ex) + b * (py - ey) + c * (pz - ez));
    const scale = (FOCAL * height) / depth;
    return depth > 0 ? [this.center[0] * width + scale * x, this.center[1] * height - scale * y] : null;
  }

  // Nothing is drawn that is nearer than this.
  get near() {
    return this.distance / 20;
  }

  // The pixels of a polygon's corners, once the part that is too near or behind the camera is cut off.
  projectPolygon(corners, size) {
    const ahead = this.axes[2];
    const depths = corners.map((corner) => dot(corner, ahead) - dot(this.eye, ahead) - this.near);
    const kept = [];
    corners.forEach((corner, i) => {
      const next = (i + 1) % corners.length;
      if (depths[i] >= 0) kept.push(corner);
      if (depths[i] * depths[next] < 0) kept.push(mix(corner, corners[next], depths[i] / (depths[i] - depths[next])));
    });
    return kept.map((corner) => this.project(corner, size));
  }

  // The rectangle around some positions, as two corners; null if one is behind the camera.
  span(points, size) {
    const pixels = points.map((point) => this.project(point, size));
    return pixels.includes(null) ? null : bounds(pixels);
  }

  // `dx` and `dy` are in heights of the picture, here and below.
  turned(dx, dy) {
    return this.with({ yaw: this.yaw - 4 * dx, pitch: this.pitch + 3 * dy });
  }

  // Slide along the floor.
  panned(dx, dy) {
    const step = this.distance / FOCAL, [cos, sin] = this.axes[0], [x, y, z] = this.target;
    const right = -dx * step, ahead = (dy * step) / Math.max(Math.sin(this.pitch), 0.3);
    const moved = [x + right * cos - ahead * sin, y + right * sin + ahead * cos];
    return this.with({ target: [...moved.map((value) => clamp(value, -1, 1)), z] });
  }

  // Magnify about a point that lies `dx` and `dy` from the target.
  zoomed(factor, dx = 0, dy = 0) {
    const { distance } = this.with({ distance: this.distance / factor }), share = distance / this.distance - 1;
    return this.panned(share * dx, share * dy).with({ distance });
  }

  // From the same side, with `points` in the middle of the rectangle `area` and filling it.
  framing(points, area, size) {
    let camera = this.with({ target: mix(...bounds(points), 0.5) }), [near, far] = DISTANCE;
    for (let step = 0; step < 14; step++) {
      const distance = Math.sqrt(near * far), span = camera.with({ distance }).span(points, size);
      const fits = span && [0, 1].every((i) => span[1][i] - span[0][i] <= area[1][i] - area[0][i]);
      [near, far] = fits ? [near, distance] : [distance, far];
    }
    camera = camera.with({ distance: far });
    const is = mix(...(camera.span(points, size) ?? area), 0.5), wanted = mix(...area, 0.5);
    return camera.with({ center: camera.center.map((value, i) => value + (wanted[i] - is[i]) / size[i]) });
  }

  // Shifted a little, so that `points` lie in `area`. Null if they are too far out, too large or too small.
  nudged(points, area, size) {
    const span = this.span(points, size);
    if (!span || diagonal(span) < 45) return null;
    const [least, most] = area.map((corner, end) => corner.map((value, i) => (value - span[end][i]) / size[i]));
    if (least.some((value, i) => value > Math.min(most[i], 0.2) || most[i] < -0.2)) return null;
    return this.with({ center: this.center.map((value, i) => value + clamp(0, least[i], most[i])) });
  }

  // A share of the way to another camera, turning the shorter way round.
  towards(other, share) {
    const turn = Math.atan2(Math.sin(other.yaw - this.yaw), Math.cos(other.yaw - this.yaw));
    const mixed = ["target", "pitch", "distance", "center"].map((key) => [key, mix(this[key], other[key], share)]);
    return this.with({ ...Object.fromEntries(mixed), yaw: this.yaw + share * turn });
  }
}

// Let a mouse, fingers and keys work on `element`. `move` gets a function from the camera to the next one;
// `point` and `click` get a pointer's event.
function listen(element, { move, point, click }) {
  const pointers = new Map(); // those that are down, with their last pixel
  let travel = 0; // pixels since the first went down
  const pixel = (event) => [event.offsetX, event.offsetY];
  const shares = (to, from) => to.map((value, i) => (value - from[i]) / element.clientHeight);
  const zoom = (factor, at) => move((camera) => {
    const target = [camera.center[0] * element.clientWidth, camera.center[1] * element.clientHeight];
    return camera.zoomed(factor, ...shares(at, target));
  });

  element.onpointerdown = (event) => {
    element.setPointerCapture(event.pointerId);
    travel = pointers.size ? Infinity : 0;
    pointers.set(event.pointerId, pixel(event));
  };
  element.onpointermove = (event) => {
    const from = pointers.get(event.pointerId), to = pixel(event);
    if (!from) return point(event);
    const other = [...pointers.values()].find((at) => at !== from), [dx, dy] = shares(to, from);
    pointers.set(event.pointerId, to);
    if ((travel += Math.hypot(dx, dy) * element.clientHeight) < 6) return; // a shaky click
    if (other) {
      const [after, before] = [to, from].map((at) => Math.hypot(...shares(at, other)) + 0.01);
      move((camera) => camera.panned(dx / 2, dy / 2));
      zoom(after / before, mix(to, other, 0.5));
    } else move((camera) => (event.shiftKey || event.buttons > 1 ? camera.panned(dx, dy) : camera.turned(dx, dy)));
  };
  element.onpointerup = (event) => {
    if (pointers.delete(event.pointerId) && travel < 6 && event.button === 0) click(event);
  };
  element.onpointercancel = (event) => pointers.delete(event.pointerId);
  element.onpointerleave = () => point(null);
  element.oncontextmenu = (event) => event.preventDefault(); // the right button pans
  element.onwheel = (event) => {
    event.preventDefault();
    const rate = event.ctrlKey ? 0.01 : 0.002; // a touchpad's pinch comes as small steps with Ctrl
    zoom(Math.exp(clamp(-event.deltaY * rate, -0.3, 0.3)), pixel(event));
  };
  element.onkeydown = (event) => {
    const arrow = { ArrowLeft: [-0.05, 0], ArrowRight: [0.05, 0], ArrowUp: [0, -0.05], ArrowDown: [0, 0.05] }[event.key];
    const factor = { "+": 1.25, "=": 1.25, "-": 0.8 }[event.key];
    if (event.ctrlKey || event.metaKey || event.altKey || event.defaultPrevented || !(arrow || factor)) return;
    event.preventDefault();
    move((camera) => (factor ? camera.zoomed(factor) : event.shiftKey ? camera.panned(...arrow) : camera.turned(...arrow)));
  };
}
