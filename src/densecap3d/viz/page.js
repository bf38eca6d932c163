// A description's list of captions and its filters, linked to the stage.

const stage = new Stage({ onpick: pick, onhover: hover });
const selected = new Set();
let scan, objects = [], shown = [];

// Of two boxes along the axes.
function iou(a, b) {
  const volume = (box) => sidesOf(box).reduce((product, side) => product * Math.max(side, 0), 1);
  const shared = volume([bounds([a[0], b[0]])[1], bounds([a[1], b[1]])[0]]);
  return shared && shared / (volume(a) + volume(b) - shared);
}

// The true box that overlaps an object most, if any does.
function closestTruth(object) {
  const overlaps = scan.truth.map((box) => iou(bounds(box.corners), bounds(object.corners)));
  const most = Math.max(0, ...overlaps);
  return most ? scan.truth[overlaps.indexOf(most)] : undefined;
}

function makeObject(found, index) {
  const { label, score, text } = found, number = index + 1, figure = score.toFixed(2);
  const heading = [["number", number], ["label", label], ["score", figure]];
  const button = rowButton(...heading.map(([name, value]) => element("span", name, value)));
  const row = tinted(element("li", "", button, text ? element("p", "caption", text) : ""), found);
  const object = { ...found, number, figure, row, button, truth: closestTruth(found) };
  row.onmousedown = (event) => {
    if (event.shiftKey) event.preventDefault(); // or the text up to here would be marked
  };
  row.onclick = (event) => chooses(event) && select(object, event.shiftKey);
  row.onpointerenter = () => hover(object);
  row.onpointerleave = () => hover(null);
  button.onfocus = () => makeTabStop(button);
  button.onkeydown = (event) => {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (!step) return;
    event.preventDefault();
    const next = shown[shown.indexOf(object) + step];
    next?.button.focus({ preventScroll: true });
    next?.row.scrollIntoView({ block: "nearest" });
  };
  return object;
}

function openScan(index) {
  scan = DATA[index];
  objects = scan.objects.map(makeObject);
  document.title = byId("name").textContent = scan.name;
  showNotes(scan.notes);
  byId("list").replaceChildren(...objects.map((object) => object.row));
  byId("list").parentNode.scrollTop = 0; // on a phone, the whole panel scrolls
  fillMenu(byId("class"), "All classes", objects.map((object) => object.label));
  filter();
  hover(null);
  stage.open(scan);
}

function filter() {
  const label = byId("class").value, hasWords = wordFilter(), least = byId("score").valueAsNumber;
  const wanted = (box) => (!label || box.label === label) && hasWords([box.label, box.name, box.text].join(" "));
  for (const object of objects) object.row.hidden = !wanted(object) || object.score < least;
  byId("list").scrollTop = 0;
  shown = objects.filter((object) => !object.row.hidden);
  for (const object of selected) if (!shown.includes(object)) selected.delete(object);
  byId("summary").textContent = `${tally(shown.length, objects.length)} · ${scan.points.toLocaleString("en")} points`;
  byId("score-value").value = least.toFixed(2);
  makeTabStop(shown[0]?.button);
  const underShown = new Set(shown.map((object) => object.truth));
  stage.show({ truth: scan.truth.filter((box) => wanted(box) || underShown.has(box)) });
  showSelection();
}

function select(object, add) {
  if (!add) selected.clear();
  if (object && !selected.delete(object)) selected.add(object);
  showSelection();
  if (selected.has(object)) stage.reveal();
}

function showSelection() {
  for (const object of objects) object.button.ariaPressed = object.row.classList.toggle("selected", selected.has(object));
  stage.show({ objects: shown, selected, chosen: [...selected] });
}

// A click on the stage.
function pick(object, add) {
  select(object, add);
  if (!object) return;
  makeTabStop(object.button);
  object.row.scrollIntoView({ block: "nearest" });
}

function hover(object) {
  if (object === stage.view.hovered) return;
  stage.view.hovered?.row.classList.remove("hovered");
  object?.row.classList.add("hovered");
  stage.show({ hovered: object });
}

document.addEventListener("keydown", (event) => event.key === "Escape" && select(null, false));
document.addEventListener("copy", (event) => {
  if (!selected.size || String(getSelection()) || event.target === byId("words")) return;
  event.clipboardData.setData("text/plain", [...selected].map((object) => object.text ?? object.label).join("\n"));
  event.preventDefault();
});
byId("filters").oninput = (event) => {
  filter();
  if (event.target !== byId("score") && event.target.value) stage.revealAll();
};
byId("picker").append(...DATA.map(({ name }, index) => new Option(name, index)));
byId("picker").onchange = (event) => openScan(event.target.value);
byId(DATA.length > 1 ? "name" : "picker").hidden = true;
openScan(0);
