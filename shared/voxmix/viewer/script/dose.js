// The dose on the scan's planes, and its colours.

import { apply, clamp, PLANES, voxelAt } from "viewer/geometry.js";

/** A place along the dose's third axis as an index of its uneven frames. @param {number[]} heights @param {number} z */
function frameAt(heights, z) {
  let below = 0;
  while (below < heights.length - 2 && heights[below + 1] <= z) below++;
  return below + (z - heights[below]) / (heights[below + 1] - heights[below]);
}

/**
 * The dose in Gy at indices of its own grid, trilinearly. Over half a voxel past the outer centres it is NaN.
 * @param {Dose} dose @param {number} x @param {number} y @param {number} height
 */
function sample({ shape, levels, heights, low, step }, x, y, height) {
  const z = heights ? frameAt(heights, height) : height;
  const width = shape[0];
  const area = width * shape[1];
  if (Math.min(x, y, z, width - 1 - x, shape[1] - 1 - y, shape[2] - 1 - z) < -0.501) return NaN;
  const i = clamp(x, 0, width - 1);
  const j = clamp(y, 0, shape[1] - 1);
  const k = clamp(z, 0, shape[2] - 1);
  const [u, v, w] = [i - (i | 0), j - (j | 0), k - (k | 0)];
  const first = (i | 0) + (j | 0) * width + (k | 0) * area;
  const [right, down, deeper] = [u ? 1 : 0, v ? width : 0, w ? area : 0];
  const along = (/** @type {number} */ at) => levels[at] + u * (levels[at + right] - levels[at]);
  const near = along(first) * (1 - v) + along(first + down) * v;
  const far = along(first + deeper) * (1 - v) + along(first + deeper + down) * v;
  return low + step * (near + w * (far - near));
}

/** @param {Dose} dose @param {number[]} voxel */
export function doseAt(dose, voxel) {
  const [x, y, z] = apply(dose.fromScan, voxel);
  return sample(dose, x, y, z);
}

/** The dose at each voxel of a plane. @param {Dose} dose @param {number} axis @param {number} plane @param {Patch} patch */
export function dosePlane(dose, axis, plane, { width, height }) {
  const values = new Float32Array(width * height);
  const [dx, dy, dz] = dose.fromScan.map((row) => row[PLANES[axis].across]);
  for (let row = 0; row < height; row++) {
    const [x, y, z] = apply(dose.fromScan, voxelAt(axis, plane, 0, row));
    for (let at = 0; at < width; at++) values[row * width + at] = sample(dose, x + at * dx, y + at * dy, z + at * dz);
  }
  return values;
}

/** From blue for no dose to red for the highest, in 256 steps of red, green and blue. */
export const WASH = Array.from({ length: 256 }, (_, index) =>
  [3, 2, 1].map((peak) => Math.round(255 * clamp(1.5 - Math.abs(0.6 + (2.9 * index) / 255 - peak), 0, 1))),
);

/** @param {Dose} dose @param {number} gy */
export const washIndex = (dose, gy) => Math.round(255 * clamp(gy / (dose.high || 1), 0, 1));

/** The largest of 1, 2 and 5 times a power of ten that is at most `limit`. @param {number} limit */
export function roundBelow(limit) {
  const power = 10 ** Math.floor(Math.log10(limit));
  return power * ([5, 2].find((factor) => factor * power <= limit) ?? 1);
}

/** A few round doses below the highest. @param {Dose} dose */
export function usualLevels({ high }) {
  const step = roundBelow((high || 1) / 4.5);
  const levels = Array.from({ length: Math.floor(high / step) }, (_, at) => Number(((at + 1) * step).toPrecision(6)));
  return levels.slice(1).slice(-6);
}
