// How the chosen objects are kept in sight: which side to look from, and what the surface must leave open.
// A box is its lowest and its highest corner here. The constants' lengths are in metres.

const SKY = 9; // a height above all of a scan, in diagonals
const MOST_CHOSEN = 8; // as many as can have a callout
const MARGIN = [0.02, 0.15]; // what lies this little in front of a box may belong to its object: no detector is exact
const SURROUNDINGS = [0.4, 1]; // how much is shown to each side of the chosen objects
const NEIGHBORHOOD = 1.5; // the points this near to them decide which side to look from
const MOST_NEIGHBORS = 3000;
const YAWS = Array.from({ length: 12 }, (_, step) => 0.3 + (step * Math.PI) / 6);
const PITCHES = [0.85, 0.5];

const sidesOf = ([low, high]) => high.map((value, i) => value - low[i]);

const grown = ([low, high], length) => [low.map((value) => value - length), high.map((value) => value + length)];

// Whether the ray from `point` along `direction` enters a box that the point is not in.
function runsInto(point, direction, [low, high]) {
  let enter = -Infinity;
  let leave = Infinity;
  for (let i = 0; i < 3; i++) {
    const ends = [(low[i] - point[i]) / direction[i], (high[i] - point[i]) / direction[i]];
    enter = Math.max(enter, Math.min(...ends));
    leave = Math.min(leave, Math.max(...ends));
  }
  return 0 < enter && enter < leave;
}

class Sight {
  // `objects` are the chosen ones, at least one. The scene's diagonal is `metres` long.
  constructor(objects, metres) {
    this.metres = metres;
    this.boxes = objects.slice(-MOST_CHOSEN).map(({ corners }) => bounds(corners));
    this.whole = bounds(objects.flatMap(({ corners }) => corners));
    this.reach = clamp(Math.max(...sidesOf(this.whole)) * metres, ...SURROUNDINGS) / metres;
  }

  // The corners of the floor plan around the objects, which a close view shows.
  get surroundings() {
    const [low, high] = grown(this.whole, this.reach);
    const height = mix(low[2], high[2], 0.5);
    return [low[0], high[0]].flatMap((x) => [low[1], high[1]].map((y) => [x, y, height]));
  }

  // The surface is left out where it stands in front of an opening's `box`, by more than its `margin`.
  // The first is a column around all the objects, so that a wall opens by more than a keyhole. The others are
  // the objects' own, and what they hold is always drawn, even above the cut.
  get openings() {
    const [low, high] = grown(this.whole, this.reach / 2);
    const column = [low.with(2, this.whole[0][2]), high.with(2, SKY)];
    const [least, most] = MARGIN.map((length) => length / this.metres);
    const own = this.boxes.map((box) => ({
      box: grown(box, least / 2),
      margin: clamp(0.1 * Math.max(...sidesOf(box)), least, most),
    }));
    return [{ box: column, margin: 0.9 * this.reach }, ...own];
  }

  // A camera that looks from the side with the best view. That is `current`, if it is given and nearly as good.
  clearestSide(mesh, top, current) {
    const neighbors = this.neighbors(mesh);
    const isOwn = (point) => this.boxes.some((box) => inside(point, box));
    const others = neighbors.filter((point) => !isOwn(point) && point[2] < top);
    const ownCount = neighbors.filter(isOwn).length;
    const openSide = this.towardsMiddleOf(neighbors);
    const [width, depth, height] = sidesOf(this.whole);
    const faces = [depth * height, width * height, width * depth];

    // Each of the three terms runs from 0 to 1.
    const merit = ({ axes: [, , ahead] }) => {
      const blocking = others.filter((point) => this.boxes.some((box) => runsInto(point, ahead, box))).length;
      const clear = (ownCount + 1) / (ownCount + blocking + 1);
      const large = dot(faces, ahead.map(Math.abs)) / (Math.hypot(...faces) || 1);
      const frontal = (1 - dot(openSide, ahead)) / 2; // from behind, a scanned cabinet is a hollow shell
      return clear + 0.4 * large + 0.8 * frontal;
    };
    const cameras = PITCHES.flatMap((pitch) => YAWS.map((yaw) => new Camera({ yaw, pitch })));
    const merits = cameras.map(merit);
    const best = Math.max(...merits);
    return current && merit(current) > best - 0.15 ? current : cameras[merits.indexOf(best)];
  }

  // An even sample of the surface's points in and around the objects.
  neighbors({ positions }) {
    const region = grown(this.whole, NEIGHBORHOOD / this.metres);
    const points = [];
    for (let at = 0; at < positions.length; at += PATCH_FLOATS) {
      const point = [positions[at], positions[at + 1], positions[at + 2]];
      if (inside(point, region)) points.push(point);
    }
    const step = Math.ceil(points.length / MOST_NEIGHBORS);
    return points.filter((_, index) => index % step === 0);
  }

  // A level vector from the objects to the middle of some points. At an outer wall, it has length 1 and points
  // into the room. Amid the furniture it is short.
  towardsMiddleOf(points) {
    if (!points.length) return [0, 0, 0];
    const from = mix(...this.whole, 0.5);
    const to = mix(...bounds(points), 0.5);
    const [x, y] = [to[0] - from[0], to[1] - from[1]];
    const length = Math.max(Math.hypot(x, y), NEIGHBORHOOD / 2 / this.metres);
    return [x / length, y / length, 0];
  }
}
