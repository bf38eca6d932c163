// A validation's objects as a list. The stage shows one at a time, with its true box and each run's box.

const KINDS = ["missed", "badly boxed", "badly described", "found"];
const TWO = DATA.runs.length > 1;
const RUNS = DATA.runs.map((name, index) => {
  return { name, number: TWO ? "AB"[index] : "model", color: ["#1a6fd4", "#c4500a"][index], ink: "#fff", bold: true };
});
const TRUE_BOX = { number: "true", color: INK, ink: "#fff", bold: true, dashes: [7, 5] };

// An order gives an object the numbers to sort it by, lowest first.
const merit = ({ cider, kind, iou }) => [cider ?? 0, KINDS.indexOf(kind), iou ?? 0];
const gain = ({ results: [a, b] }) => merit(b).map((value, i) => value - merit(a)[i]);
const negated = (values) => values.map((value) => -value);
const ORDERS = Object.fromEntries([
  ...(TWO ? [
    ["Most different", (object) => negated([...gain(object).map(Math.abs), differs(object)])],
    ["B's losses first", gain],
    ["B's gains first", (object) => negated(gain(object))],
  ] : []),
  ...RUNS.map(({ number }, run) => [TWO ? `${number}'s worst first` : "Worst first", ({ results }) => merit(results[run])]),
  ...(TWO ? [] : [["Best first", ({ results }) => negated(merit(results[0]))]]),
  ["By scan", () => []],
]);

const stage = new Stage();
const objects = DATA.scans.flatMap((scan) => scan.objects.map((object) => makeObject(object, scan)));
const references = Object.assign(element("div", ""), { id: "references" });
const kindMenus = RUNS.map(makeKindMenu);
let shown = [], current;

function differs({ results: [a, b] }) {
  return a.kind !== b.kind || a.text !== b.text || a.iou !== b.iou;
}

// Such as "IoU 0.43 · CIDEr 12.0", without the figures that are unknown.
function figures(...entries) {
  const known = entries.filter(([, value]) => Number.isFinite(value));
  return known.map(([name, value, digits]) => `${name} ${value.toFixed(digits)}`).join(" · ");
}

function badge(run) {
  return TWO ? tinted(element("span", "number", run.number), run) : "";
}

function makeObject(described, scan) {
  const truth = scan.truth.find(({ id }) => id === described.id), label = truth?.label ?? "no true box";
  const place = `${scan.name}, object ${described.id}`, captions = described.results.map(({ text }) => text).join(" ");
  const said = described.references.join(" "), texts = { captions, references: said, all: [label, place, captions, said].join(" ") };
  const button = element("button", "", element("span", "label", label), element("span", "place", place));
  const row = element("li", "", button, ...described.results.flatMap(resultLines));
  const object = { ...described, scan, truth, label, texts, button, row };
  row.onclick = (event) => chooses(event) && object !== current && step(object);
  return object;
}

function resultLines({ kind, text, iou, cider, looseCider, label, objectness }, run) {
  const outcome = element("span", "kind", kind);
  outcome.dataset.kind = kind;
  const scores = element("span", "score", figures(["IoU", iou, 2], ["CIDEr", cider, 1]));
  const more = figures(["objectness", objectness, 2], ["CIDEr@0.25", kind === "badly boxed" ? looseCider : null, 1]);
  const about = label ? element("p", "about", `${kind === "missed" ? "Closest box" : "Box"}: ${label} · ${more}`) : "";
  return [element("p", "result", badge(RUNS[run]), outcome, scores), text ? element("p", "caption", text) : "", about];
}

function makeKindMenu({ number }, run) {
  const menu = Object.assign(element("select", TWO ? "" : "wide"), { id: `kind-${run}`, autocomplete: "off" });
  menu.ariaLabel = TWO ? `Outcome in ${number}` : "Outcome";
  fillMenu(menu, "All outcomes", objects.map(({ results }) => results[run].kind), KINDS);
  for (const option of TWO ? menu.options : []) option.prepend(`${number}: `);
  return menu;
}

function filter() {
  const label = byId("class").value, hasWords = wordFilter(), within = byId("within").value;
  const wanted = (object) =>
    (!label || object.label === label) &&
    kindMenus.every(({ value }, run) => !value || object.results[run].kind === value) &&
    hasWords(object.texts[within]);
  const keyed = objects.filter(wanted).map((object) => [ORDERS[byId("order").value](object), object]);
  keyed.sort(([a], [b]) => a.map((value, i) => value - b[i]).find(Boolean) ?? 0);
  shown = keyed.map(([, object]) => object);

  const rows = new DocumentFragment();
  for (const { row } of shown) rows.append(row);
  byId("list").replaceChildren(rows);
  byId("list").scrollTop = 0;
  const differing = TWO ? ` · ${shown.filter(differs).length.toLocaleString("en")} differing` : "";
  byId("summary").textContent = tally(shown.length, objects.length) + differing;
  byId("runs").replaceChildren(...RUNS.map(runLine));
  choose(shown[0]);
}

// A run's name, and its mean CIDEr over the objects that are listed.
function runLine(run, index) {
  const mean = shown.reduce((sum, { results }) => sum + (results[index].cider ?? NaN), 0) / shown.length;
  return element("p", "", badge(run), element("span", "label", run.name), element("span", "score", figures(["CIDEr", mean, 2])));
}

// Open an object's row and put it on the stage. Without one, the stage has no boxes.
function choose(object) {
  for (const one of [current, object].filter(Boolean)) one.button.ariaExpanded = one.row.classList.toggle("selected", one === object);
  if (!(current = object)) return stage.show({ objects: [], truth: [] });
  const { scan, truth, results, attainable } = object;
  const heading = ["References", figures(["attainable CIDEr", attainable, 1])].filter(Boolean).join(" · ");
  const sentences = object.references.map((text) => element("li", "", text));
  references.replaceChildren(element("p", "place", heading), element("ul", "", ...sentences));
  object.row.append(references);

  const boxes = results.map((result, run) => {
    const text = result.kind === "missed" ? "No box was matched. This is the closest." : result.text;
    return { ...result, ...RUNS[run], text, figure: figures(["IoU", result.iou, 2]) };
  });
  boxes.push({ ...truth, ...TRUE_BOX, text: object.references[0], figure: "" });
  stage.show({ objects: boxes.filter(({ corners }) => corners), truth: scan.truth.filter((box) => box !== truth) });
  if (scan !== stage.scene) stage.open(scan);
  stage.face();
}

function step(object) {
  if (!object) return;
  choose(object);
  if (document.activeElement.closest("#list")) object.button.focus({ preventScroll: true });
  object.row.scrollIntoView({ block: "nearest" });
}

// Fields keep their keys, and the stage its arrows.
document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.defaultPrevented) return;
  const [letter, arrow] = [{ j: 1, k: -1 }[event.key.toLowerCase()], { ArrowDown: 1, ArrowUp: -1 }[event.key]];
  if (!(letter || arrow) || event.target.matches(letter ? "#words" : "select, [type=range]")) return;
  event.preventDefault();
  step(shown[shown.indexOf(current) + (letter ?? arrow)]);
});
document.title = DATA.runs.join(" and ");
showNotes(DATA.notes);
fillMenu(byId("class"), "All classes", objects.map(({ label }) => label));
byId("order").append(...Object.keys(ORDERS).map((name) => new Option(name)));
byId("order").after(...kindMenus);
byId("filters").oninput = filter;
byId("show-callouts").checked = innerWidth > 640; // on a phone they would hide the object
filter();
