// What is drawn over the scan, on the screen and in a saved picture: boxes, their numbers, and callouts.
// A rectangle is its top left and its bottom right corner.

const INK = "#1c2430", SOFT = "#5b6576", FONT = 'Inter, system-ui, "Helvetica Neue", Arial, sans-serif';
const GAP = 12, PADDING = 11, LINE = 20, TAG = 19; // pixels
const CALLOUT_WIDTH = [240, 400], CALLOUT_LINES = 7;
const SMALL = 20; // a box with a shorter diagonal on the screen gets no number
const CROWD = 25; // with more boxes in sight, they are drawn lighter and numbers keep their distance

// Rows of a box's corners, anticlockwise as seen from outside.
const FACES = [[0, 1, 3, 2], [4, 6, 7, 5], [0, 4, 5, 1], [2, 3, 7, 6], [0, 2, 6, 4], [1, 5, 7, 3]];

const overlap = (a, b, gap = 0) => [0, 1].every((i) => a[0][i] < b[1][i] + gap && b[0][i] < a[1][i] + gap);

// Whether a polygon runs anticlockwise on the screen, where y points down.
function anticlockwise(pixels) {
  const areas = pixels.map(([x, y], i) => x * pixels.at(i - 1)[1] - y * pixels.at(i - 1)[0]);
  return areas.reduce((sum, area) => sum + area, 0) > 0;
}

// A box on the screen, with paths of its near and its far faces. Nothing if it is out of sight.
// Its number stands at the `anchor`, the middle of its lid.
function outline(object, camera, size) {
  const faces = FACES.map((rows) => camera.projectPolygon(rows.map((row) => object.corners[row]), size));
  const pixels = faces.flat();
  if (!pixels.length || !overlap(bounds(pixels), [[0, 0], size])) return [];
  const front = new Path2D(), back = new Path2D();
  for (const face of faces) {
    const path = anticlockwise(face) ? front : back;
    face.forEach((pixel, i) => (i ? path.lineTo(...pixel) : path.moveTo(...pixel)));
    path.closePath();
  }
  const [low, high] = bounds(object.corners);
  const lid = [...mix(low, high, 0.5).slice(0, 2), high[2]];
  const summit = pixels.reduce((highest, pixel) => (pixel[1] < highest[1] ? pixel : highest));
  return { object, front, back, summit, span: bounds(pixels), anchor: camera.project(lid, size) ?? summit };
}

class Overlay {
  // `view` has the `objects` to show, best first, the `selected` and the `hovered` among them, the `truth`,
  // whether to draw `callouts`, and whether this is for `print`, which has no list for numbers to refer to.
  constructor(context, size, view) {
    Object.assign(this, { context, size, view });
    const columns = clamp(Math.floor((size[0] - GAP) / (CALLOUT_WIDTH[0] + GAP)), 1, 4), rows = size[1] < 480 ? 1 : 2;
    const firsts = view.objects.filter((object, i, all) => all.findIndex((o) => o.label === object.label) === i);
    const best = [...new Set([...firsts, ...view.objects])].slice(0, rows * Math.min(columns, 3));
    const called = !view.callouts ? [] : view.selected.size ? [...view.selected].slice(-rows * columns) : best;
    this.perRow = view.selected.size && called.length <= columns ? called.length : Math.ceil(called.length / rows);
    this.width = Math.min((size[0] - GAP) / this.perRow - GAP, CALLOUT_WIDTH[1]);
    this.lines = new Map(called.map((object) => [object, this.calloutLines(object)]));
    const tallest = Math.max(...called.map((object) => this.heightOf(object)));
    const [top, bottom] = [0, this.perRow].map((before) => GAP + (called.length > before ? tallest + GAP : 0));
    this.free = [[GAP, top], [size[0] - GAP, size[1] - bottom]]; // what no callout covers
  }

  calloutLines({ text }) {
    const lines = this.wrap(text ?? "", this.width - 2 * PADDING);
    return lines.length > CALLOUT_LINES ? [...lines.slice(0, CALLOUT_LINES - 1), "…"] : lines;
  }

  wrap(text, width) {
    const lines = [];
    for (const word of text.match(/\S+/g) ?? []) {
      const longer = `${lines.at(-1)} ${word}`;
      if (lines.length && this.measure(longer, "15px") <= width) lines[lines.length - 1] = longer;
      else lines.push(word);
    }
    return lines;
  }

  heightOf(object) {
    return 2 * PADDING + LINE * (1 + this.lines.get(object).length);
  }

  draw(camera) {
    const { objects, selected, hovered, truth, print } = this.view;
    const outlines = (boxes) => boxes.flatMap((box) => outline(box, camera, this.size));
    const named = ({ object }) => selected.has(object) || this.lines.has(object);
    const marked = (shape) => named(shape) || (shape.object === hovered && !print);
    this.shapes = outlines(print && selected.size ? [...selected] : objects);
    const first = this.shapes.filter(marked), rest = this.shapes.filter((shape) => !marked(shape));
    const trueShapes = outlines(truth), crowded = this.shapes.length > CROWD;

    for (const { front, object } of rest) {
      this.stroke(front, object.color, crowded ? 1.1 : 1.8, selected.size ? 0.3 : crowded ? 0.7 : 1);
    }
    for (const { front } of trueShapes) {
      this.stroke(front, "#fff", 1.2, 0.8);
      this.stroke(front, INK, 1.2, 1, [5, 4]);
    }
    this.strokeBoldly(first);

    for (const shape of first) if (selected.has(shape.object)) shape.anchor = this.inSight(shape.summit);
    this.separate(first.filter(named));
    const cards = this.cards(first.filter(({ object, anchor }) => this.lines.has(object) && inside(anchor, [[0, 0], this.size])));
    const numbers = first.map(({ object, anchor }) => {
      const text = object === hovered && !print ? `${object.number} ${object.label}` : object.number;
      return { object, text, rectangle: this.around(anchor, text) };
    });
    // Then the true boxes' names and the other numbers take what room is left, or are left out.
    const names = [], taken = [...cards, ...numbers].map((mark) => mark.rectangle);
    const claim = (marks, object, text, places, gap) => {
      const rectangle = places.map((at) => this.around(at, text)).find((a) => !taken.some((b) => overlap(a, b, gap)));
      if (!rectangle) return;
      taken.push(rectangle);
      marks.push({ object, text, rectangle });
    };
    const large = (shape) => diagonal(shape.span) >= SMALL;
    for (const { object, span, anchor: [x] } of trueShapes.filter(large)) {
      const places = [0.6, 0.8, 1, 0.3, 0].map((share) => [x, mix(...span, share)[1]]);
      if (object.name) claim(names, { color: "#fff", ink: INK }, object.name, places, 1);
    }
    for (const { object, anchor } of selected.size || print ? [] : rest.filter(large)) {
      claim(numbers, object, object.number, [anchor], crowded ? 20 : 1);
    }

    for (const { leader, object } of cards) {
      this.stroke(leader, "#fff", 3.5, 0.7);
      this.stroke(leader, object.color, 1.6);
    }
    for (const { object, text, rectangle } of [...names, ...numbers]) this.tag(object, text, rectangle);
    for (const card of cards) this.callout(card);
    this.marks = [...cards, ...numbers];
  }

  // The object whose callout or number is at a pixel, or else the smallest box there.
  objectAt(pixel) {
    this.context.resetTransform();
    const boxes = this.shapes.filter(({ front }) => this.context.isPointInPath(front, ...pixel));
    boxes.sort((a, b) => diagonal(a.span) - diagonal(b.span));
    return (this.marks.find(({ rectangle }) => inside(pixel, rectangle)) ?? boxes[0])?.object ?? null;
  }

  // Boxes are never filled, which would tint what they hold. Where they coincide, each shows beside the thinner ones.
  strokeBoldly(shapes) {
    const weightOf = ({ object }) => object.weight ?? 2.6;
    for (const { back, object } of shapes) this.stroke(back, object.color, 1.2, 0.6, object.dashes);
    for (const shape of shapes) this.stroke(shape.front, "#fff", weightOf(shape) + 2, 0.8);
    for (const shape of shapes.toSorted((a, b) => weightOf(b) - weightOf(a))) {
      this.stroke(shape.front, shape.object.color, weightOf(shape), 1, shape.object.dashes);
    }
  }

  // The nearest pixel at which a number is on the stage and under no callout.
  inSight(pixel) {
    const [low, high] = this.free;
    return pixel.map((value, i) => clamp(value, low[i] + TAG / 2, high[i] - TAG / 2));
  }

  // Move anchors aside until no number covers another, as those of boxes around one thing would.
  separate(shapes) {
    const taken = [];
    for (const { object, anchor } of shapes) {
      const step = anchor[0] > 0.6 * this.size[0] ? -2 : 2;
      while (taken.some((other) => overlap(this.around(anchor, object.number), other, 2))) anchor[0] += step;
      taken.push(this.around(anchor, object.number));
    }
  }

  // Callouts go in a row at the top and one at the bottom, in the order of their objects.
  cards(shapes) {
    const along = (axis) => (a, b) => a.anchor[axis] - b.anchor[axis], { width, size } = this;
    shapes.sort(along(1));
    return [shapes.slice(0, this.perRow), shapes.slice(this.perRow)].flatMap((row, below) => {
      const slack = size[0] - GAP - row.length * (width + GAP);
      let used = 0; // of the slack
      return row.sort(along(0)).map(({ object, anchor }, column) => {
        const height = this.heightOf(object), top = below ? size[1] - GAP - height : GAP;
        const packed = GAP + column * (width + GAP);
        used = clamp(anchor[0] - width / 2 - packed, used, (slack * (column + 1)) / row.length);
        const left = packed + used, x = clamp(anchor[0], left + 24, left + width - 24);
        const leader = new Path2D(`M${x},${below ? top : top + height}L${anchor}`);
        return { object, leader, rectangle: [[left, top], [left + width, top + height]] };
      });
    });
  }

  callout({ object, rectangle }) {
    const left = rectangle[0][0] + PADDING, right = rectangle[1][0] - PADDING, y = rectangle[0][1] + PADDING + LINE / 2 - 1;
    this.plate(rectangle, 8, "#fff", object.color);
    const tag = this.around([0, y], object.number), indent = 2 * tag[1][0] + 7;
    this.tag(object, object.number, this.around([left + tag[1][0], y], object.number));
    const room = right - left - indent;
    this.write(object.label, [left + indent, y], "bold 15px", INK, "left", room);
    const fits = this.measure(object.label, "bold 15px") + 8 + this.measure(object.figure, "13px") <= room;
    if (fits) this.write(object.figure, [right, y], "13px", SOFT, "right");
    this.lines.get(object).forEach((line, i) => this.write(line, [left, y + 3 + LINE * (i + 1)], "15px", INK, "left", right - left));
  }

  // The rectangle of a tag with its middle at a pixel.
  around([x, y], text) {
    const half = Math.max(TAG, this.measure(text, "bold 11px") + 7) / 2;
    return [[x - half, y - TAG / 2], [x + half, y + TAG / 2]];
  }

  tag({ color, ink }, text, rectangle) {
    this.plate(rectangle, TAG / 2, color, color === "#fff" ? SOFT : "#fff");
    this.write(text, mix(...rectangle, 0.5), "bold 11px", ink, "center");
  }

  plate([[left, top], [right, bottom]], radius, color, edge) {
    const path = new Path2D();
    path.roundRect(left, top, right - left, bottom - top, radius);
    this.fill(path, color);
    this.stroke(path, edge, 1.3);
  }

  stroke(path, strokeStyle, lineWidth, globalAlpha = 1, dashes = []) {
    Object.assign(this.context, { strokeStyle, lineWidth, globalAlpha, lineJoin: "round" }).setLineDash(dashes);
    this.context.stroke(path);
  }

  fill(path, fillStyle, globalAlpha = 1) {
    Object.assign(this.context, { fillStyle, globalAlpha }).fill(path);
  }

  write(text, [x, y], font, fillStyle, textAlign, width) {
    Object.assign(this.context, { font: `${font} ${FONT}`, fillStyle, textAlign, textBaseline: "middle", globalAlpha: 1 });
    this.context.fillText(text, x, y + 0.5, width);
  }

  measure(text, font) {
    return Object.assign(this.context, { font: `${font} ${FONT}` }).measureText(text).width;
  }
}
