// Planes and places. Indices grow to the patient's left, back and feet, so no plane needs flipping.

/** By the axis that a plane cuts: its name, and the axes that run across and down the screen. */
export const PLANES = [
  { name: "Sagittal", across: 1, down: 2 },
  { name: "Coronal", across: 0, down: 2 },
  { name: "Axial", across: 0, down: 1 },
];

/** @param {number[]} a @param {number[]} b */
const dot = (a, b) => a[0] * b[0] + a[1] * b[1] + a[2] * b[2];

/** @param {number} value @param {number} low @param {number} high */
export const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

/** @param {number[][]} matrix @param {number[]} point */
export const apply = (matrix, point) => matrix.map((row) => dot(row, point) + row[3]);

/** @param {number[]} shape */
export const strides = (shape) => [1, shape[0], shape[0] * shape[1]];

/** The size of a voxel along an axis, in mm. @param {Case} scan @param {number} axis */
export const spacing = (scan, axis) => Math.hypot(...scan.affine.map((row) => row[axis]));

/** Where a direction in RAS points: one letter, or more if it is over 10° from an axis. @param {number[]} direction */
function letters(direction) {
  return [0, 1, 2]
    .filter((axis) => Math.abs(direction[axis]) > 0.17 * Math.hypot(...direction))
    .sort((a, b) => Math.abs(direction[b]) - Math.abs(direction[a]))
    .map((axis) => (direction[axis] > 0 ? "RAS" : "LPI")[axis])
    .join("");
}

/**
 * A plane's matrix from indices to millimetres on the screen, which a tilted gantry shears, and its sides.
 * @param {Case} scan @param {number} axis
 */
export function layOut(scan, axis) {
  const [across, down] = [PLANES[axis].across, PLANES[axis].down].map((at) => scan.affine.map((row) => row[at]));
  const width = Math.hypot(...across);
  const shear = dot(across, down) / width;
  const upright = down.map((mm, at) => mm - (shear * across[at]) / width);
  const opposite = (/** @type {number[]} */ direction) => letters(direction.map((mm) => -mm));
  return {
    matrix: new DOMMatrix([width, 0, shear, Math.hypot(...upright), 0, 0]),
    sides: { left: opposite(across), right: letters(across), top: opposite(upright), bottom: letters(upright) },
    isOblique: [across, upright].some((side) => Math.max(...side.map(Math.abs)) < 0.9995 * Math.hypot(...side)),
  };
}

/** A voxel's place along the three axes of the patient, such as "S 12.5". @param {Case} scan @param {number[]} voxel */
export function position(scan, voxel) {
  return apply(scan.affine, voxel).map((mm, axis) => `${(mm < 0 ? "LPI" : "RAS")[axis]} ${Math.abs(mm).toFixed(1)}`);
}

/** Such as "image 87", as the planning system has it. @param {Case} scan @param {number} plane */
export function sliceName(scan, plane) {
  const number = scan.numbers[plane];
  return number === null ? "between two images" : `${scan.isSeries ? "image" : "slice"} ${number}`;
}

/** The first index and the size of the box round some contours. @param {Contour[]} contours */
export function boxOf(contours) {
  const start = [0, 1, 2].map((axis) => Math.min(...contours.map((part) => part.start[axis])));
  const shape = start.map((at, axis) => Math.max(...contours.map((part) => part.start[axis] + part.shape[axis])) - at);
  return { start, shape };
}

/** The part of a plane that a box covers. @param {{start: number[], shape: number[]}} box @param {number} axis */
export function patchOf({ start, shape }, axis) {
  const { across, down } = PLANES[axis];
  return { left: start[across], top: start[down], width: shape[across], height: shape[down] };
}

/** The voxel at a place in a plane. @param {number} axis @param {number} plane @param {number} x @param {number} y */
export function voxelAt(axis, plane, x, y) {
  return [x, y].toSpliced(axis, 0, plane);
}
