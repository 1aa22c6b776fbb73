// The controls round the planes. Names reach the page only as text nodes and as values of attributes.

import { doseAt, usualLevels, WASH } from "viewer/dose.js";
import { position, strides } from "viewer/geometry.js";
import { holds } from "viewer/masks.js";
import { choose, goToOrgan } from "viewer/moves.js";
import { GRADES, ratingsOf } from "viewer/ratings.js";
import { changed, element, input, listing, setStyle, shownContours, state, tell } from "viewer/state.js";

/** The width and the level of each window for CT, in HU. */
const CT_WINDOWS = {
  "Soft tissue": [400, 40],
  Lung: [1500, -600],
  Bone: [1800, 400],
  Brain: [80, 40],
  Liver: [150, 60],
};

/** @param {string} tag @param {object} properties @param {...(Node | string)} children */
export function make(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** Each preset's lowest and highest grey. @param {Channel} channel @returns {Record<string, number[]>} */
export function presets({ isCt, window, low, high }) {
  const ofCt = Object.entries(CT_WINDOWS).map(([name, [width, level]]) => [
    name,
    [level - width / 2, level + width / 2],
  ]);
  const usual = isCt ? Object.fromEntries(ofCt) : {};
  const isListed = Object.values(usual).map(String).includes(String(window));
  return { ...usual, ...(isListed ? {} : { Automatic: window }), "Full range": [low, Math.max(high, low + 1e-6)] };
}

/** Each brings a part of the lists up to date. @type {(() => void)[]} */
let updates = [];
let shownLists = "";

/** @param {Set<string>} hidden @param {string} name @param {string} colour */
function toggle(hidden, name, colour = "") {
  const onchange = () => hidden.delete(name) || hidden.add(name);
  const box = make("input", { type: "checkbox", ariaLabel: `Show ${name}`, onchange });
  box.style.accentColor = colour;
  updates.push(() => Object.assign(box, { checked: !hidden.has(name) }));
  return box;
}

/** A piece of a set's line. @param {Case} scan @param {string} set */
function sample(scan, set) {
  const [svg, path] = ["svg", "path"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  path.setAttribute("d", "M0 4H40");
  path.setAttribute("stroke-dasharray", setStyle(scan, set).dashes.join(" "));
  updates.push(() => path.setAttribute("stroke", setStyle(scan, set).colour || "currentColor"));
  svg.append(path);
  return svg;
}

/** A contour's button, which shows its rating. @param {Case} scan @param {Entry} entry @param {Contour} contour */
function ratingCell(scan, entry, contour) {
  const button = make("button", { className: "cell", onclick: () => choose(scan, contour) });
  updates.push(() => {
    const grade = ratingsOf(entry).find(([organ, set]) => organ === contour.organ && set === contour.set)?.[2];
    const title = `${contour.organ}, ${contour.set}: ${grade ? GRADES[grade - 1] : "not rated"}`;
    Object.assign(button, { textContent: grade ?? "", title, ariaLabel: title, ariaPressed: contour === state.chosen });
    button.dataset.grade = String(grade ?? "");
  });
  return button;
}

/** @param {Case} scan @param {Entry} entry */
function organTable(scan, entry) {
  const sets = element("rating").hasAttribute("open") ? scan.sets : [];
  const heads = sets.map((set) => make("th", { title: set }, set.length < 3 ? set : "", sample(scan, set)));
  const rows = scan.organs.map(({ name, colour }) => {
    const onclick = () => {
      tell("");
      goToOrgan(scan, name);
    };
    const jump = make("button", { className: "name", title: "Go there", onclick }, name);
    const cells = sets.map((set) => {
      const contour = scan.contours.find((other) => other.organ === name && other.set === set);
      return contour ? make("td", {}, ratingCell(scan, entry, contour)) : make("td", { title: `Not in ${set}` }, "–");
    });
    const row = make("tr", {}, make("td", {}, toggle(state.hiddenOrgans, name, colour), jump), ...cells);
    updates.push(() => row.classList.toggle("current", state.chosen?.organ === name));
    return row;
  });
  return [make("tr", {}, make("th", {}), ...heads), ...rows];
}

/** Fill the lists of sets and organs. @param {Case} scan @param {Entry} entry */
export function listContours(scan, entry) {
  updates = [];
  shownLists = "";
  const sets = scan.sets.map((set) => make("label", {}, toggle(state.hiddenSets, set), sample(scan, set), set));
  element("sets").replaceChildren(...sets);
  element("organs").replaceChildren(...organTable(scan, entry));
  updates.push(() => {
    const rated = listing.cases.reduce((sum, other) => sum + ratingsOf(other).length, 0);
    const all = listing.cases.reduce((sum, other) => sum + other.contours, 0);
    const here = `${ratingsOf(entry).length} of ${entry.contours} rated`;
    element("progress").textContent =
      listing.cases.length > 1 ? `${here} in this case, ${rated} of ${all} in all.` : `${here}.`;
    element("chosen").textContent = state.chosen ? `${state.chosen.organ}, ${state.chosen.set}` : "Choose a contour.";
  });
  changed();
}

/** Fit the controls to a new case. @param {Case} scan @param {Entry} entry */
export function setUp(scan, entry) {
  element("channel").replaceChildren(...scan.channels.map(({ name }, at) => new Option(name, String(at))));
  element("channel").hidden = scan.channels.length < 2;
  element("contours").hidden = element("rating").hidden = !listing.cases.some((other) => other.contours);
  element("differ").hidden = scan.sets.length < 2;
  element("dose").hidden = !scan.dose;
  if (scan.dose) {
    const levels = usualLevels(scan.dose);
    input("levels").defaultValue = levels.join("  "); // what the user has typed stays
    input("wash-from").defaultValue = String(levels[0] ?? 0);
    const colours = WASH.filter((_, at) => at % 15 === 0).map((colour) => `rgb(${colour})`);
    element("scale").firstElementChild?.setAttribute("style", `background: linear-gradient(to right, ${colours})`);
    element("scale-high").textContent = `${scan.dose.high.toFixed(1)} Gy`;
  }
  listContours(scan, entry);
}

/** @param {number} value @param {Values} values */
const rounded = (value, { step }) => value.toFixed(Math.max(Math.round(-Math.log10(step)), 0));

/** What lies under the pointer, or else where the planes meet. @param {Case} scan */
function readout(scan) {
  const voxel = state.pointer ?? state.cursor;
  const channel = scan.channels[state.channel];
  const parts = [];
  if (channel) {
    const level = channel.levels[strides(scan.shape).reduce((sum, step, axis) => sum + step * voxel[axis], 0)];
    parts.push(`${rounded(channel.low + channel.step * level, channel)}${channel.isCt ? " HU" : ""}`);
  }
  if (scan.dose) {
    const gy = doseAt(scan.dose, voxel);
    parts.push(Number.isNaN(gy) ? "outside the dose grid" : `${gy.toFixed(2)} Gy`);
  }
  parts.push(`${position(scan, voxel).join(", ")} mm`);
  const here = shownContours(scan).filter((contour) => holds(contour, voxel));
  for (const [organ, contours] of Map.groupBy(here, (contour) => contour.organ)) {
    parts.push(scan.sets.length > 1 ? `${organ} (${contours.map(({ set }) => set).join(", ")})` : organ);
  }
  return parts.join("\u2003·\u2003");
}

let shownControls = "";

/** @param {Case} scan */
export function paintControls(scan) {
  element("readout").textContent = readout(scan);
  const channel = scan.channels[state.channel];
  const key = JSON.stringify([scan.file, state.channel, state.windows]);
  if (!channel || key === shownControls) return;
  shownControls = key;
  const [black, white] = state.windows[state.channel];
  const options = Object.entries(presets(channel)).map(([name, window]) => {
    return new Option(name, name, false, String(window) === String([black, white]));
  });
  element("preset").replaceChildren(make("option", { hidden: true }, "Custom"), ...options);
  input("channel").value = String(state.channel);
  input("width").value = rounded(white - black, channel);
  input("level").value = rounded((white + black) / 2, channel);
}

/** The lists change far less often than the planes. @param {Entry} entry */
export function paintLists(entry) {
  const hidden = [[...state.hiddenSets], [...state.hiddenOrgans]];
  const key = JSON.stringify([
    hidden,
    state.chosen?.set,
    state.chosen?.organ,
    input("by-set").checked,
    ratingsOf(entry),
  ]);
  if (key !== shownLists) for (const update of updates) update();
  shownLists = key;
}
