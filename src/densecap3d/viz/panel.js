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

const PLURALS = [[/s$/, ""], [/es$/, ""], [/ies$/, "y"], [/ves$/, "f"]]; // English endings, and their singulars
const UNSPACED = /[\p{sc=Han}\p{sc=Hiragana}\p{sc=Katakana}\p{sc=Thai}\p{sc=Lao}\p{sc=Khmer}\p{sc=Myanmar}]/u;

// A test of whether a text has all the words that were typed. A word finds those that start with it, and its
// singular: "red" finds "reddish" and not "covered", and "chairs" finds "chair". A number finds only itself. In a
// script without spaces, such as Chinese, a word may stand anywhere.
function wordFilter() {
  const wordsOf = (text) => text.toLowerCase().match(/[\p{L}\p{M}\p{N}_]+/gu) ?? [];
  const tests = wordsOf(byId("words").value).map((typed) => {
    if (/^\d+$/.test(typed)) return (word) => word === typed;
    if (UNSPACED.test(typed)) return (word) => word.includes(typed);
    const singulars = PLURALS.map(([ending, singular]) => typed.replace(ending, singular));
    return (word) => word.startsWith(typed) || word.includes(`_${typed}`) || singulars.includes(word);
  });
  return (text) => {
    const words = tests.length ? wordsOf(text) : [];
    return tests.every((test) => words.some(test));
  };
}

// The button of a row. The list is one Tab stop, so Tab passes over it unless `makeTabStop` chose it.
const rowButton = (...children) => Object.assign(element("button", "", ...children), { tabIndex: -1 });

function makeTabStop(button) {
  for (const other of byId("list").querySelectorAll("[tabindex='0']")) other.tabIndex = -1;
  if (button) button.tabIndex = 0;
}

// Such as "3 of 12 objects".
function tally(shown, all) {
  const count = (shown < all ? `${shown.toLocaleString("en")} of ` : "") + (all ? all.toLocaleString("en") : "No");
  return `${count} ${all === 1 ? "object" : "objects"}`;
}

// Whether a click on a row chooses it, and is not the end of marking its text.
const chooses = (event) => event.target.closest("button") || event.shiftKey || getSelection().isCollapsed;
