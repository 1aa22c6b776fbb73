// What is being shown. Whoever changes it calls `changed`.

export const state = {
  /** Null while a case is being read. @type {Case | null} */
  scan: null,
  /** The voxel at which the planes meet. */
  cursor: [0, 0, 0],
  /** The voxel under the pointer. @type {number[] | null} */
  pointer: null,
  /** The axis of the plane that the keys scroll. */
  active: 2,
  channel: 0,
  /** Each channel's lowest and highest grey. @type {number[][]} */
  windows: [],
  /** @type {Set<string>} */
  hiddenSets: new Set(),
  /** @type {Set<string>} */
  hiddenOrgans: new Set(),
  /** The contour that a key would rate. @type {Contour | null} */
  chosen: null,
  /** Whether contours and dose are hidden for the moment. */
  isBare: false,
};

/** @param {string} id */
export const element = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/** @param {string} id */
export const input = (id) => /** @type {HTMLInputElement} */ (element(id));

/** @type {Listing} */
export const listing = JSON.parse(element("listing").textContent);

/** @param {string} text */
export function tell(text) {
  element("message").textContent = text;
}

/** @type {((scan: Case) => void)[]} */
export const painters = [];
let isDue = false;

/** Paint before the next frame, however many changes come until then. */
export function changed() {
  if (isDue) return;
  isDue = true;
  requestAnimationFrame(() => {
    isDue = false;
    for (const paint of painters) if (state.scan) paint(state.scan);
  });
}

/** The contours whose set and organ are switched on. @param {Case} scan */
export const switchedOn = (scan) =>
  scan.contours.filter(({ set, organ }) => !state.hiddenSets.has(set) && !state.hiddenOrgans.has(organ));

/** @param {Case} scan */
export const shownContours = (scan) => (input("solo").checked && state.chosen ? [state.chosen] : switchedOn(scan));

const DASHES = [[], [9, 5], [2, 4], [12, 4, 2, 4], [20, 6], [5, 9], [12, 4, 2, 4, 2, 4], [2, 4, 2, 12]];
const SET_COLOURS = ["#5fd35f", "#ff7fc4", "#35c5f0", "#f5c518", "#ff6b5e", "#d083ff", "#ffffff"];

/** A set's dashes, and its colour if the sets have one each. @param {Case} scan @param {string} set */
export function setStyle(scan, set) {
  const place = scan.sets.indexOf(set);
  const colour = input("by-set").checked ? SET_COLOURS[place % SET_COLOURS.length] : "";
  return { dashes: DASHES[place % DASHES.length], colour };
}
