// Opening cases, and wiring the keys and the controls.

import { listContours, make, paintControls, paintLists, presets, setUp } from "viewer/controls.js";
import { loadCase } from "viewer/decode.js";
import { choose, goToOrgan, inOrder, nextContour, nextDisagreement } from "viewer/moves.js";
import { enlarge, frame, scroll, toggleFit, zoom } from "viewer/panes.js";
import { GRADES, rate, ratingsOf, saveRatings } from "viewer/ratings.js";
import { changed, element, input, listing, painters, state, tell } from "viewer/state.js";

/** More sets than this start switched off. */
const FIRST_SETS = 4;
let entry = listing.cases[0];
let loads = 0;

/** Go where a report's link says, with its set beside the reference. Without one, start with the first contour that has no rating. @param {Case} scan @param {URLSearchParams} link */
function start(scan, link) {
  const organ = scan.organs.find(({ name }) => name === link.get("organ"))?.name;
  const plane = link.has("slice") ? scan.numbers.indexOf(Number(link.get("slice"))) : -1;
  state.cursor = scan.shape.map((side) => side >> 1);
  if (scan.sets.includes(link.get("set") ?? "")) {
    state.hiddenSets.clear();
    for (const set of scan.sets.slice(1)) if (set !== link.get("set")) state.hiddenSets.add(set);
  }
  if (organ) {
    if (plane >= 0 || !nextDisagreement(scan, 1, organ)) goToOrgan(scan, organ, plane < 0 ? undefined : plane);
    return;
  }
  const rated = ratingsOf(entry).map(([name, set]) => String([name, set]));
  const first =
    inOrder(scan).find((contour) => !rated.includes(String([contour.organ, contour.set]))) ?? inOrder(scan)[0];
  if (first) choose(scan, first);
  if (!listing.blinding) frame(scan, scan.contours);
  if (link.has("organ")) tell(`No set has ${link.get("organ")}.`);
}

/** Show the case and the place that the address names. */
async function open() {
  const link = new URLSearchParams(location.hash.slice(1));
  const wanted = listing.cases.find((other) => other.case === (link.get("case") ?? other.case));
  const load = ++loads;
  const before = state.scan;
  Object.assign(state, { scan: null, chosen: null, pointer: null });
  document.body.dataset.case = "";
  tell("Reading the scan…");
  try {
    if (!wanted)
      throw new Error("This viewer does not have that case. Choose one above, or write it with voxmix view.");
    entry = wanted;
    input("case").value = String(listing.cases.indexOf(entry));
    const scan = before?.file === entry.file ? before : await loadCase(entry, listing.format);
    if (load !== loads) return;
    const staysCt = (/** @type {number} */ at) => before?.channels[at]?.isCt && scan.channels[at].isCt;
    state.windows = scan.channels.map(({ window }, at) => (staysCt(at) ? state.windows[at] : window));
    state.channel = state.channel < scan.channels.length ? state.channel : 0;
    if (load === 1 && !listing.blinding) for (const set of scan.sets.slice(FIRST_SETS)) state.hiddenSets.add(set);
    state.scan = scan;
    element("cut").hidden = !scan.isCut;
    tell(scan.channels.length ? "" : "The scan is not at hand, so only the contours are shown.");
    enlarge(scan.sliceAxis);
    frame(scan, []);
    start(scan, link);
    setUp(scan, entry);
    requestAnimationFrame(() => Object.assign(document.body.dataset, { case: entry.case }));
  } catch (error) {
    if (load === loads) tell(error instanceof Error ? error.message : String(error));
  }
}

/** @param {number} place */
function goToCase(place) {
  if (listing.cases[place]) location.hash = String(new URLSearchParams({ case: listing.cases[place].case }));
}

/** Rate the chosen contour and go on. The first key only opens the ratings, which show what is chosen. @param {Case} scan @param {number} grade */
function rateChosen(scan, grade) {
  if (!element("rating").hasAttribute("open")) return element("rating").toggleAttribute("open");
  if (!state.chosen) return;
  if (!inOrder(scan).includes(state.chosen)) {
    tell(`${state.chosen.organ}, ${state.chosen.set} is switched off, and was not rated.`);
    return nextContour(scan, 1);
  }
  const isLast = state.chosen === inOrder(scan).at(-1);
  const done = `${state.chosen.organ}, ${state.chosen.set}: ${GRADES[grade - 1] ?? "cleared"}.`;
  const then = entry === listing.cases.at(-1) ? "Save the CSV when you are done." : "] opens the next case.";
  tell(isLast && grade ? `${done} That was the last contour. ${then}` : done);
  rate(entry, state.chosen, grade);
  if (grade && !isLast) nextContour(scan, 1);
}

/** @param {Case} scan */
function nextPreset(scan) {
  if (!scan.channels.length) return;
  const windows = Object.values(presets(scan.channels[state.channel]));
  state.windows[state.channel] =
    windows[(windows.map(String).indexOf(String(state.windows[state.channel])) + 1) % windows.length];
}

/** The keys that may be held down. @type {Record<string, number>} */
const SCROLLS = { arrowup: -1, arrowleft: -1, arrowdown: 1, arrowright: 1, pageup: -10, pagedown: 10 };
/** @type {Record<string, number>} */
const ZOOMS = { "+": 1.2, "=": 1.2, "-": 1 / 1.2 };

/** `step` is -1 with Shift. @type {Record<string, (scan: Case, step: number) => unknown>} */
const KEYS = {
  f: toggleFit,
  w: nextPreset,
  c: (scan) => Object.assign(state, { channel: (state.channel + 1) % (scan.channels.length || 1) }),
  h: () => Object.assign(state, { isBare: true }),
  s: () => input("solo").click(),
  d: nextDisagreement,
  n: nextContour,
  "[": () => goToCase(listing.cases.indexOf(entry) - 1),
  "]": () => goToCase(listing.cases.indexOf(entry) + 1),
  ...Object.fromEntries([0, 1, 2, 3, 4].map((grade) => [grade, (/** @type {Case} */ scan) => rateChosen(scan, grade)])),
};

document.onkeydown = (event) => {
  const key = event.key.toLowerCase();
  const isTyping = event.target instanceof Element && event.target.matches("[type=number], #levels, select");
  const isShortcut = (event.ctrlKey || event.metaKey || event.altKey) && !"[]".includes(key); // AltGr types those
  if (!state.scan || isTyping || isShortcut || !(key in SCROLLS || key in ZOOMS || key in KEYS)) return;
  event.preventDefault();
  if (key in SCROLLS) scroll(state.scan, state.active, SCROLLS[key]);
  else if (key in ZOOMS) zoom(ZOOMS[key]);
  else if (!event.repeat) KEYS[key](state.scan, event.shiftKey ? -1 : 1);
  changed();
};
document.onkeyup = window.onblur = () => {
  state.isBare = false;
  changed();
};

/** What each control does once it is clicked or changed. @type {Record<string, (scan: Case) => unknown>} */
const CLICKS = {
  fit: toggleFit,
  differ: (scan) => nextDisagreement(scan, 1),
  "all-organs": (scan) => {
    if (state.hiddenOrgans.size) state.hiddenOrgans.clear();
    else for (const { name } of scan.organs) state.hiddenOrgans.add(name);
  },
};
/** @param {Case} scan */
function typedWindow(scan) {
  const [width, level] = [input("width").valueAsNumber, input("level").valueAsNumber];
  if (scan.channels.length && width > 0 && !Number.isNaN(level))
    state.windows[state.channel] = [level - width / 2, level + width / 2];
}
/** @type {typeof CLICKS} */
const CHANGES = {
  channel: () => Object.assign(state, { channel: Number(input("channel").value) }),
  preset: (scan) =>
    state.windows.splice(state.channel, 1, presets(scan.channels[state.channel])[input("preset").value]),
  width: typedWindow,
  level: typedWindow,
};
for (const [type, actions] of Object.entries({ click: CLICKS, change: CHANGES, input: {} })) {
  document.addEventListener(type, ({ target }) => {
    if (state.scan && target instanceof Element) /** @type {typeof CLICKS} */ (actions)[target.id]?.(state.scan);
    if (type === "change" && target instanceof HTMLSelectElement) target.blur(); // the keys go back to the planes
    changed();
  });
}

element("case").append(...listing.cases.map((other, at) => new Option(other.case, String(at))));
element("case").onchange = () => goToCase(Number(input("case").value));
element("previous-case").onclick = () => goToCase(listing.cases.indexOf(entry) - 1);
element("next-case").onclick = () => goToCase(listing.cases.indexOf(entry) + 1);
element("save").onclick = saveRatings;
element("rating").ontoggle = () => state.scan && listContours(state.scan, entry);
for (const [at, name] of GRADES.entries()) {
  const button = make(
    "button",
    { onclick: () => state.scan && rateChosen(state.scan, at + 1) },
    `${at + 1}\u2002${name}`,
  );
  button.dataset.grade = String(at + 1);
  element("grades").append(button);
}
painters.push(paintControls, () => paintLists(entry));
window.onhashchange = open;
open();
