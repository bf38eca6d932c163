// A description's list of captions and its filters, linked to the stage. Users' text enters only as text nodes.

const stage = new Stage({ onpick: pick, onhover: hover });
const selected = new Set();
let scan, objects = [], shown = [];

// Text as lower-case words with a space before each, so that a search finds "red" and not "covered".
const searchable = (text) => (text.toLowerCase().match(/[\p{L}\p{M}\p{N}]+/gu) ?? []).map((word) => ` ${word}`);

function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

function makeObject(found, index) {
  const { label, score, text } = found, number = index + 1;
  const heading = [["number", number], ["label", label], ["score", score.toFixed(2)]];
  const button = element("button", "", ...heading.map(([name, value]) => element("span", name, value)));
  const row = element("li", "", button, text ? element("p", "caption", text) : "");
  const object = { ...found, number, row, button };
  row.style.setProperty("--color", found.color);
  row.style.setProperty("--on-color", found.ink);
  row.onmousedown = (event) => {
    if (event.shiftKey) event.preventDefault(); // or the text up to here would be marked
  };
  row.onclick = (event) => {
    if (!button.contains(event.target) && !event.shiftKey && !getSelection().isCollapsed) return; // marking text
    select(object, event.shiftKey);
  };
  row.onpointerenter = () => hover(object);
  row.onpointerleave = () => hover(null);
  button.onkeydown = (event) => {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (!step) return;
    event.preventDefault();
    shown[shown.indexOf(object) + step]?.button.focus();
  };
  return object;
}

function openScan(index) {
  scan = DATA[index];
  objects = scan.objects.map(makeObject);
  document.title = byId("name").textContent = scan.name;
  byId("notes").replaceChildren(...scan.notes.map((note) => element("li", "", note)));
  byId("list").replaceChildren(...objects.map((object) => object.row));
  byId("list").parentNode.scrollTop = 0; // on a phone, the whole panel scrolls

  // The chosen class stays chosen from scan to scan, as the other filters do.
  const chosen = byId("class").value, labels = new Set([chosen, ...objects.map((object) => object.label)]);
  const option = (label) => {
    const text = `${label} (${objects.filter((object) => object.label === label).length})`;
    return new Option(text, label, false, label === chosen);
  };
  byId("class").replaceChildren(new Option("All classes", ""), ...[...labels].filter(Boolean).sort().map(option));
  filter();
  hover(null);
  stage.open(scan);
}

function filter() {
  const label = byId("class").value, words = searchable(byId("words").value), least = byId("score").valueAsNumber;
  const wanted = (box) => {
    const own = words.length ? searchable(`${box.label} ${box.text ?? ""}`).join("") : "";
    return (!label || box.label === label) && words.every((word) => own.includes(word));
  };
  for (const object of objects) object.row.hidden = !wanted(object) || object.score < least;
  byId("list").scrollTop = 0;
  shown = objects.filter((object) => !object.row.hidden);
  for (const object of selected) if (!shown.includes(object)) selected.delete(object);
  const count = (shown.length < objects.length ? `${shown.length} of ` : "") + (objects.length || "No");
  const noun = objects.length === 1 ? "object" : "objects";
  byId("summary").textContent = `${count} ${noun} · ${scan.points.toLocaleString("en")} points`;
  byId("score-value").value = least.toFixed(2);
  stage.show({ truth: scan.truth.filter(wanted) });
  showSelection();
}

function select(object, add) {
  if (!add) selected.clear();
  if (object && !selected.delete(object)) selected.add(object);
  showSelection();
  if (selected.has(object)) stage.reveal([...selected]);
}

function showSelection() {
  for (const object of objects) object.button.ariaPressed = object.row.classList.toggle("selected", selected.has(object));
  stage.show({ objects: shown, selected });
}

// A click on the stage.
function pick(object, add) {
  select(object, add);
  object?.row.scrollIntoView({ block: "nearest" });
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
byId("filters").oninput = filter;
byId("picker").append(...DATA.map(({ name }, index) => new Option(name, index)));
byId("picker").onchange = (event) => openScan(event.target.value);
byId(DATA.length > 1 ? "name" : "picker").hidden = true;
openScan(0);
