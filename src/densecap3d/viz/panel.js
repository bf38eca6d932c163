// What the panels beside the stage share. Users' text enters them only as text nodes.

function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

// Give a node the colour of a box, and the ink that can be read on it.
function tinted(node, { color, ink }) {
  node.style.setProperty("--color", color);
  node.style.setProperty("--on-color", ink);
  return node;
}

const showNotes = (notes) => byId("notes").replaceChildren(...notes.map((note) => element("li", "", note)));

// Fill a menu with `all` and with `names`, each with how often it is among `values`. Its choice stays.
function fillMenu(menu, all, values, names = [...new Set([menu.value, ...values])].filter(Boolean).sort()) {
  const option = (name) => {
    const count = values.filter((value) => value === name).length;
    return new Option(`${name} (${count.toLocaleString("en")})`, name, false, name === menu.value);
  };
  menu.replaceChildren(new Option(all, ""), ...names.map(option));
}

// A test of whether a text has words that start with all of those typed, so "red" does not find "covered".
function wordFilter() {
  const wordsOf = (text) => (text.toLowerCase().match(/[\p{L}\p{M}\p{N}]+/gu) ?? []).map((word) => ` ${word}`);
  const typed = wordsOf(byId("words").value);
  return (text) => {
    const own = typed.length ? wordsOf(text).join("") : "";
    return typed.every((word) => own.includes(word));
  };
}

// Such as "3 of 12 objects".
function tally(shown, all) {
  const count = (shown < all ? `${shown.toLocaleString("en")} of ` : "") + (all ? all.toLocaleString("en") : "No");
  return `${count} ${all === 1 ? "object" : "objects"}`;
}

// Whether a click on a row chooses it, and is not the end of marking its text.
const chooses = (event) => event.target.closest("button") || event.shiftKey || getSelection().isCollapsed;
