// The caption list, the boxes and the callouts, linked to each other. Users' text enters only as text nodes.

const scans = JSON.parse(byId("scans").textContent);
const CALLOUT_WIDTH = 270; // pixels
let scan, objects = [], truth = [], hovered = null;
const selected = new Set();

function element(tag, className, ...children) {
  const svg = ["g", "path", "circle", "text"].includes(tag);
  const node = svg ? document.createElementNS(byId("overlay").namespaceURI, tag) : document.createElement(tag);
  node.setAttribute("class", className);
  node.append(...children);
  return node;
}

function card(object, number) {
  const score = element("span", "score", object.score.toFixed(2));
  const heading = element("span", "heading", element("span", "number", number), element("span", "label", object.label), score);
  return object.caption ? [heading, element("span", "caption", object.caption)] : [heading];
}

function makeBox(corners, ...marks) {
  const front = element("path", "front"), back = element("path", "back");
  return { corners, front, box: element("g", "box", back, front), back, badge: element("g", "badge", ...marks) };
}

function makeObject(found, index) {
  const dot = element("circle", ""), number = index + 1;
  dot.setAttribute("r", 10);
  const object = {
    ...found,
    ...makeBox(found.corners, dot, element("text", "", number)),
    row: element("li", "", element("button", "", ...card(found, number))),
    callout: element("div", "callout", ...card(found, number)),
    leader: element("path", "leader"),
  };
  object.parts = [object.box, object.badge, object.row, object.callout, object.leader];
  for (const part of object.parts) part.style.setProperty("--color", object.color);
  object.row.onclick = (event) => select(object, event.shiftKey);
  object.row.onpointerenter = () => hover(object);
  object.row.onpointerleave = () => hover(null);
  return object;
}

async function openScan(index) {
  scan = scans[index];
  selected.clear();
  objects = scan.objects.map(makeObject);
  truth = scan.truth.map(({ corners, label }) => makeBox(corners, element("text", "", label === "others" ? "" : label)));
  document.title = byId("name").textContent = scan.name;
  byId("list").replaceChildren(...objects.map((object) => object.row));
  byId("boxes").replaceChildren(...objects.map((object) => object.box).reverse());
  byId("badges").replaceChildren(...objects.map((object) => object.badge).reverse());
  byId("true-boxes").replaceChildren(...truth.flatMap(({ box, badge }) => [box, badge]));
  byId("truth-switch").hidden = !truth.length;
  byId("cut").value = scan.cut;
  refresh();
  await drawScan(scan, scan.cut, homeCamera(scan));
  place();
}

const passing = () => objects.filter((object) => object.score >= byId("score").valueAsNumber);

// The objects with callouts: the chosen ones, or else as many as fit, the best of each class first.
function featured() {
  if (!byId("show-callouts").checked) return [];
  if (selected.size) return [...selected];
  const firsts = passing().filter((object, i, all) => all.findIndex((o) => o.label === object.label) === i);
  return [...new Set([...firsts, ...passing()])].slice(0, 2 * Math.min(3, Math.floor(plot.clientWidth / CALLOUT_WIDTH)));
}

// Bring everything in line with the controls and the selection.
function refresh() {
  const shown = new Set(passing());
  for (const object of selected) if (!shown.has(object)) selected.delete(object);
  const called = featured();
  for (const object of objects) {
    for (const part of object.parts) {
      part.classList.toggle("filtered", !shown.has(object));
      part.classList.toggle("selected", selected.has(object));
      part.classList.toggle("featured", called.includes(object));
      part.classList.toggle("muted", selected.size > 0 && !selected.has(object));
      part.classList.toggle("hovered", object === hovered);
    }
  }
  const count = (shown.size < objects.length ? `${shown.size} of ` : "") + (objects.length || "No");
  const noun = objects.length === 1 ? "object" : "objects";
  byId("summary").textContent = `${count} ${noun} · ${scan.points.toLocaleString("en")} points`;
  byId("score-value").value = byId("score").valueAsNumber.toFixed(2);
  byId("cut-value").value = `${Math.round(100 * byId("cut").value)}%`;
  byId("true-boxes").classList.toggle("filtered", !byId("show-truth").checked);
  place();
}

// Move the boxes and the callouts to where the camera sees them.
function place() {
  if (!matrices()) return;
  const project = projector();
  for (const item of [...objects, ...truth]) {
    item.shape = outline(item.corners, project);
    item.front.setAttribute("d", item.shape.front);
    item.back.setAttribute("d", item.shape.back);
    item.badge.setAttribute("transform", `translate(${item.shape.anchor ?? "-99,-99"})`);
  }
  const along = (axis) => (a, b) => a.shape.anchor[axis] - b.shape.anchor[axis];
  const called = featured().filter((object) => object.shape.anchor).sort(along(1));
  const half = Math.ceil(called.length / 2);
  for (const [id, row] of [["above", called.slice(0, half)], ["below", called.slice(half)]]) {
    byId(id).replaceChildren(...row.sort(along(0)).map((object) => object.callout));
    for (const { callout, leader, shape } of row) {
      const { left, right, top, bottom } = callout.getBoundingClientRect();
      const x = Math.min(Math.max(shape.anchor[0], left + 24), right - 24);
      leader.setAttribute("d", `M${x},${id === "above" ? bottom : top}L${shape.anchor}`);
    }
  }
  byId("leaders").replaceChildren(...called.map((object) => object.leader));
}

function select(object, add) {
  const again = selected.has(object) && (add || selected.size === 1);
  if (!add) selected.clear();
  if (again) selected.delete(object);
  else if (object) selected.add(object);
  refresh();
}

function hover(object) {
  if (object === hovered) return;
  hovered = object;
  byId("stage").classList.toggle("pointing", Boolean(object));
  refresh();
}

// The object whose number is under the pointer, or else the smallest box there.
function objectAt({ clientX: x, clientY: y }) {
  const seen = passing().filter((object) => object.shape?.anchor);
  const numbered = seen.find(({ shape }) => Math.hypot(shape.anchor[0] - x, shape.anchor[1] - y) <= 10);
  const boxes = seen.filter((object) => object.front.isPointInFill(new DOMPoint(x, y)));
  return numbered ?? boxes.sort((a, b) => a.shape.area - b.shape.area)[0] ?? null;
}

let pressed = null;
byId("stage").onpointerdown = (event) => (pressed = event);
byId("stage").onpointermove = (event) => hover(event.buttons ? null : objectAt(event));
byId("stage").onpointerleave = () => hover(null);
byId("stage").onpointerup = (event) => {
  if (event.button || !pressed || Math.hypot(event.x - pressed.x, event.y - pressed.y) > 4) return; // a drag
  const object = objectAt(event);
  select(object, event.shiftKey);
  object?.row.scrollIntoView({ block: "nearest" });
};
document.onkeydown = (event) => event.key === "Escape" && select(null, false);
for (const id of ["score", "cut", "show-callouts", "show-truth"]) byId(id).oninput = refresh;
byId("cut").onchange = () => drawScan(scan, byId("cut").valueAsNumber, glScene()?.getCamera());
byId("reset").onclick = () => Plotly.relayout(plot, { "scene.camera": homeCamera(scan) });
byId("picker").append(...scans.map(({ name }, index) => new Option(name, index)));
byId("picker").onchange = (event) => openScan(event.target.value);
byId(scans.length > 1 ? "name" : "picker").hidden = true;

openScan(0).then(() => followCamera(place));
