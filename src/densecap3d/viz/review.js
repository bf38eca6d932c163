// A validation's objects as a list. The stage shows one at a time, with its true box and each run's box.

const KINDS = ["missed", "badly boxed", "badly described", "found"];
const TWO = DATA.runs.length > 1;
const TAG_LETTERS = 16; // a longer name loses its middle on a tag
const RUNS = DATA.runs.map((name, index) => ({
  name,
  number: name.length > TAG_LETTERS ? `${name.slice(0, TAG_LETTERS / 2)}…${name.slice(1 - TAG_LETTERS / 2)}` : name,
  color: ["#1a6fd4", "#c4500a"][index],
  ink: "#fff",
  weight: TWO ? [6.5, 2.6][index] : 3.4, // so that boxes which coincide lie within each other
}));
const TRUE_BOX = { number: "true", color: INK, ink: "#fff", weight: 1.8, dashes: [6, 6] };

// An order gives an object the numbers to sort it by, lowest first.
const merit = ({ cider, kind, iou }) => [cider ?? 0, KINDS.indexOf(kind), iou ?? 0];
const gain = ({ results: [a, b] }) => merit(b).map((value, i) => value - merit(a)[i]);
const negated = (values) => values.map((value) => -value);
const ORDERS = Object.fromEntries([
  ...(TWO ? [
    ["Most different", (object) => negated([...gain(object).map(Math.abs), differs(object)])],
    [`${RUNS[1].name}: losses first`, gain],
    [`${RUNS[1].name}: gains first`, (object) => negated(gain(object))],
    ...RUNS.map(({ name }, run) => [`${name}: worst first`, ({ results }) => merit(results[run])]),
  ] : [
    ["Worst first", ({ results }) => merit(results[0])],
    ["Best first", ({ results }) => negated(merit(results[0]))],
  ]),
  ["By scan", () => []],
]);

const stage = new Stage();
const objects = DATA.scans.flatMap((scan) => scan.objects.map((object) => makeObject(object, scan)));
const references = Object.assign(element("div", ""), { id: "references" });
const kindMenus = RUNS.map(makeKindMenu);
const controls = [...["class", "order", "words", "within"].map(byId), ...kindMenus]; // those that the address holds
let shown = [], current;

// The rows

function differs({ results: [a, b] }) {
  return a.kind !== b.kind || a.text !== b.text || a.iou !== b.iou;
}

// Such as "IoU 0.43 · CIDEr 12.0", without the figures that are unknown.
function figures(...entries) {
  const known = entries.filter(([, value]) => Number.isFinite(value));
  return known.map(([name, value, digits]) => `${name} ${value.toFixed(digits)}`).join(" · ");
}

function scoresOf({ iou, cider }) {
  return figures(["IoU", iou, 2], ["CIDEr", cider, 1]);
}

function badge(run, text = run.number) {
  return tinted(element("span", "number", text), run);
}

function kindBadge(kind) {
  const node = element("span", "kind", kind);
  node.dataset.kind = kind;
  return node;
}

function makeObject(described, scan) {
  const truth = scan.truth.find(({ id }) => id === described.id);
  const { label, name } = truth ?? { label: "no true box", name: "no true box" };
  const place = `${scan.name}, object ${described.id}`;
  const title = `${name} ${place}`;
  const captions = described.results.map(({ text }) => text).join(" ");
  const said = described.references.join(" ");
  const texts = { title, captions, references: said, all: [title, label, captions, said].join(" ") };

  const button = rowButton(element("span", "label", name), element("span", "place", place));
  const row = element("li", "", button, ...described.results.flatMap(resultLines));
  const object = { ...described, scan, truth, label, name, place, texts, button, row };
  row.onclick = (event) => {
    if (!chooses(event) || object === current) return;
    step(object);
    writeAddress({ remember: true });
  };
  return object;
}

function resultLines(result, run, results) {
  const { kind, text, reason, looseCider, label, objectness, corners } = result;
  const sameBox = run > 0 && corners && String(corners) === String(results[0].corners);
  const scores = element("span", "score", sameBox ? "same box · " : "", scoresOf(result));
  const more = figures(["objectness", objectness, 2], ["CIDEr@0.25", kind === "badly boxed" ? looseCider : null, 1]);
  return [
    element("p", "result", TWO ? badge(RUNS[run]) : "", kindBadge(kind), scores),
    reason ? element("p", "reason", reason) : "",
    text ? element("p", "caption", text) : "",
    label ? element("p", "about", `${kind === "missed" ? "Closest box" : "Box"}: ${label} · ${more}`) : "",
  ];
}

// The filters, and the summary of what they leave

function makeKindMenu({ name }, run) {
  const menu = Object.assign(element("select", TWO ? "" : "wide"), { id: `kind-${run}`, autocomplete: "off" });
  menu.ariaLabel = TWO ? `Outcome in ${name}` : "Outcome";
  return menu;
}

// Each entry of a menu counts what the list would hold if it were chosen. `passing(menu)` gives the objects that
// pass all other filters.
function fillMenus(passing) {
  const labels = [...new Set(objects.map(({ label }) => label))].sort();
  fillMenu(byId("class"), "All classes", passing(byId("class")).map(({ label }) => label), labels);
  kindMenus.forEach((menu, run) => {
    fillMenu(menu, TWO ? "any outcome" : "All outcomes", passing(menu).map(({ results }) => results[run].kind), KINDS);
    if (TWO) for (const option of menu.options) option.prepend(`${RUNS[run].number}: `);
  });
}

// Make the list, the menus and the summary agree with the controls.
function filter() {
  const hasWords = wordFilter();
  const within = byId("within").value;
  const worded = objects.filter(({ texts }) => hasWords(texts[within]));
  const valueOf = (object, menu) => (menu === byId("class") ? object.label : object.results[kindMenus.indexOf(menu)].kind);
  const passing = (except) => {
    const menus = [byId("class"), ...kindMenus].filter((menu) => menu.value && menu !== except);
    return worded.filter((object) => menus.every((menu) => valueOf(object, menu) === menu.value));
  };
  fillMenus(passing);

  // Objects that the words name come before those whose sentences only mention them.
  const mentioned = (object) => within === "all" && !hasWords(object.texts.title);
  const order = ORDERS[byId("order").value];
  const keyed = passing().map((object) => [[mentioned(object), ...order(object)], object]);
  keyed.sort(([a], [b]) => a.map((value, i) => value - b[i]).find(Boolean) ?? 0);
  shown = keyed.map(([, object]) => object);

  const rows = new DocumentFragment();
  for (const { row } of shown) rows.append(row);
  byId("list").replaceChildren(rows);
  byId("list").scrollTop = 0;
  const differing = TWO ? ` · ${shown.filter(differs).length.toLocaleString("en")} differing` : "";
  byId("summary").textContent = tally(shown.length, objects.length) + differing;
  showCosts();
}

// A table that leads from the attainable CIDEr of the listed objects to each run's, by what each outcome costs.
function showCosts() {
  const share = (values) => values.reduce((sum, value) => sum + (value ?? NaN), 0) / shown.length;
  const points = (value) => (Number.isFinite(value) ? value.toFixed(2).replace("-", "−") : "");
  const line = (heading, cellsOf) => {
    const cells = RUNS.flatMap((_, run) => cellsOf(run)).map((cell) => element("td", "", cell));
    return element("tr", "", element("th", "", heading), ...cells);
  };
  const cost = (kind) => line(kindBadge(kind), (run) => {
    const own = shown.filter(({ results }) => results[run].kind === kind);
    const gaps = own.map(({ results, attainable }) => results[run].cider - (attainable ?? NaN));
    return [own.length.toLocaleString("en"), points(share(gaps))];
  });
  const names = RUNS.map((run) => Object.assign(element("th", "", badge(run, run.name)), { colSpan: 2 }));
  const attainable = line("Attainable", () => ["", points(share(shown.map((object) => object.attainable)))]);
  const scored = line("Score", (run) => ["", points(share(shown.map(({ results }) => results[run].cider)))]);
  byId("costs").replaceChildren(
    element("thead", "", element("tr", "", element("td", ""), ...names), line("", () => ["objects", "CIDEr"])),
    element("tbody", "", attainable, ...KINDS.map(cost)),
    element("tfoot", "", scored),
  );
}

// The chosen object

// Open an object's row and put it on the stage. Without one, the stage has no boxes.
function choose(object) {
  for (const one of [current, object].filter(Boolean)) {
    one.button.ariaExpanded = one.row.classList.toggle("selected", one === object);
  }
  current = object;
  makeTabStop(object?.button);
  if (!object) {
    stage.show({ objects: [], selected: new Set(), chosen: [], truth: [], legend: [], filename: null });
    return stage.open(stage.scene ?? DATA.scans[0]);
  }
  const heading = ["References", figures(["attainable CIDEr", object.attainable, 1])].filter(Boolean).join(" · ");
  const sentences = object.references.map((text) => element("li", "", text));
  references.replaceChildren(element("p", "place", heading), element("ul", "", ...sentences));
  object.row.append(references);
  stage.show(viewOf(object));
  stage.open(object.scan);
}

// What the stage shows of an object.
function viewOf({ scan, id, truth, name, place, results, references }) {
  const trueBox = { ...truth, ...TRUE_BOX, label: name, text: references[0], figure: "" };
  const runBoxes = results.map(({ corners, kind, reason, text, iou }, run) => {
    return { ...RUNS[run], corners, label: kind, text: reason ?? text, figure: figures(["IoU", iou, 2]) };
  });
  const boxes = [trueBox, ...runBoxes].filter(({ corners }) => corners);
  const verdicts = results.map((result, run) => {
    const outcome = [result.kind, scoresOf(result)].filter(Boolean).join(" · ");
    return `${RUNS[run].name}: ${outcome}. ${result.reason ?? result.text}`;
  });
  return {
    objects: boxes,
    selected: new Set(boxes),
    chosen: boxes.slice(0, 1),
    truth: scan.truth.filter((box) => box !== truth),
    legend: [`${place}: ${name}`, ...verdicts],
    filename: `${scan.name}-${id}`,
  };
}

// Choose an object, and scroll its row to the `block` of the list.
function step(object, block = "nearest") {
  if (!object) return;
  choose(object);
  if (document.activeElement.closest("#list")) object.button.focus({ preventScroll: true });
  object.row.scrollIntoView({ block });
}

// The address, such as review.html#scan=scene0011_00&object=5&class=chair

const defaultOf = (control) => control.options?.[0].value ?? "";

// With `remember`, Back returns to the state before this one.
function writeAddress({ remember }) {
  const state = new URLSearchParams(current ? { scan: current.scan.name, object: current.id } : {});
  for (const control of controls) if (control.value !== defaultOf(control)) state.set(control.id, control.value);
  if (remember) history.pushState(null, "", `#${state}`);
  else history.replaceState(null, "", `#${state}`);
}

function readAddress() {
  const state = new URLSearchParams(location.hash.slice(1));
  for (const control of controls) {
    control.value = state.get(control.id) ?? defaultOf(control);
    if (control.selectedIndex === -1) control.value = defaultOf(control); // the address is from another page
  }
  filter();
  const named = shown.find(({ scan, id }) => scan.name === state.get("scan") && String(id) === state.get("object"));
  if (named) step(named, "start");
  else choose(shown[0]);
}

// The keys. Up and Down step through the list, unless Tab led to a menu, a slider or the stage, which need them.

let tabbedTo = null;

function stepOf(event) {
  if (event.ctrlKey || event.metaKey || event.altKey) return 0;
  const keepsArrows = event.target === tabbedTo && event.target.matches("select, [type=range], canvas");
  const arrow = keepsArrows ? 0 : { ArrowDown: 1, ArrowUp: -1 }[event.key];
  const letter = event.target === byId("words") ? 0 : { j: 1, k: -1 }[event.key.toLowerCase()];
  return arrow || letter;
}

document.addEventListener("keydown", (event) => {
  const rows = stepOf(event);
  if (!rows) return;
  event.preventDefault();
  step(shown[shown.indexOf(current) + rows]);
}, { capture: true });
document.addEventListener("keyup", (event) => {
  if (event.key === "Tab") tabbedTo = event.target;
  if (stepOf(event)) writeAddress({ remember: false }); // not at each step of a held key: browsers limit the rate
});
document.addEventListener("pointerdown", () => (tabbedTo = null));

document.title = DATA.runs.join(" and ");
showNotes(DATA.notes);
byId("order").append(...Object.keys(ORDERS).map((name) => new Option(name, name)));
byId("order").after(...kindMenus);
fillMenus(() => objects);
byId("filters").oninput = (event) => {
  filter();
  choose(shown[0]);
  writeAddress({ remember: event.target !== byId("words") });
};
byId("show-callouts").checked = innerWidth > 640; // on a phone they would hide the object
addEventListener("popstate", readAddress);
readAddress();
