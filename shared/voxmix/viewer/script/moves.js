// Going to an organ, to the next contour and to the next disagreement.

import { sliceName } from "viewer/geometry.js";
import { disagreements, middleOf } from "viewer/masks.js";
import { frame } from "viewer/panes.js";
import { changed, input, state, switchedOn, tell } from "viewer/state.js";

/** @param {Case} scan @param {string} organ */
const contoursOf = (scan, organ) => scan.contours.filter((contour) => contour.organ === organ);

/** Choose an organ's contour in the set that is chosen, or else in one that is shown. @param {Case} scan @param {string} organ */
function chooseOrgan(scan, organ) {
  const contours = contoursOf(scan, organ);
  const shown = contours.filter(({ set }) => !state.hiddenSets.has(set));
  state.chosen = shown.find(({ set }) => set === state.chosen?.set) ?? shown[0] ?? contours[0];
  state.hiddenOrgans.delete(organ);
  frame(scan, contours);
}

/** Go to an organ, on the slice `plane` or else its middle one. @param {Case} scan @param {string} organ @param {number} [plane] */
export function goToOrgan(scan, organ, plane) {
  chooseOrgan(scan, organ);
  state.cursor = middleOf(scan, contoursOf(scan, organ), plane);
  state.cursor[scan.sliceAxis] = plane ?? state.cursor[scan.sliceAxis];
}

/** The planes stay where they are for another set's contour of the same organ. @param {Case} scan @param {Contour} contour */
export function choose(scan, contour) {
  if (contour.organ !== state.chosen?.organ) goToOrgan(scan, contour.organ);
  state.chosen = contour;
  state.hiddenSets.delete(contour.set);
  state.hiddenOrgans.delete(contour.organ);
  changed();
}

/** The contours that are switched on, organ by organ. @param {Case} scan */
export const inOrder = (scan) =>
  scan.organs.flatMap(({ name }) => switchedOn(scan).filter(({ organ }) => organ === name));

/** @param {Case} scan @param {number} step */
export function nextContour(scan, step) {
  const order = scan.organs.flatMap(({ name }) => contoursOf(scan, name));
  if (step < 0) order.reverse();
  const at = state.chosen ? order.indexOf(state.chosen) + 1 : 0;
  const shown = switchedOn(scan);
  const next = [...order.slice(at), ...order].find((contour) => shown.includes(contour));
  if (next) choose(scan, next);
}

const tour = { key: "", places: /** @type {ReturnType<typeof disagreements>} */ ([]), at: -1 };

/**
 * Go on through the disagreements of what is switched on, or to the worst of one `organ`. Tells if there is one.
 * @param {Case} scan @param {number} step @param {string} [organ]
 */
export function nextDisagreement(scan, step, organ) {
  const sets = scan.sets.filter((set) => !state.hiddenSets.has(set));
  const key = JSON.stringify([scan.file, sets, [...state.hiddenOrgans]]);
  if (key !== tour.key)
    Object.assign(tour, { key, places: disagreements(scan, switchedOn(scan), sets.length), at: -1 });
  const count = tour.places.length;
  const at = organ
    ? tour.places.findIndex((place) => place.organ === organ)
    : (Math.max(tour.at + step, -1) + count) % count;
  const place = tour.places[at];
  if (!place) {
    if (!organ) tell(sets.length > 1 ? "The sets that are shown agree." : "Switch on two sets to compare them.");
    return false;
  }
  tour.at = organ && at ? -1 : at;
  chooseOrgan(scan, place.organ);
  state.cursor = place.voxel();
  input("solo").checked = false;
  const lacking = sets.filter((set) => !contoursOf(scan, place.organ).some((contour) => contour.set === set));
  const area = `${place.cm2.toFixed(place.cm2 < 1 ? 2 : 1)} cm² on ${sliceName(scan, place.plane)}`;
  tell(
    `Disagreement ${at + 1} of ${count}: ${place.organ}, ${area}.${lacking.length ? ` Not in ${lacking.join(", ")}.` : ""}`,
  );
  return true;
}
