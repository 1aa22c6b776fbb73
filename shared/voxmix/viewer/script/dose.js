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
  const edge = -0.501;
  if (x < edge || y < edge || z < edge || width - 1 - x < edge || shape[1] - 1 - y < edge || shape[2] - 1 - z < edge)
    return NaN;
  const u = x > 0 && x < width - 1 ? x - (x | 0) : 0;
  const v = y > 0 && y < shape[1] - 1 ? y - (y | 0) : 0;
  const w = z > 0 && z < shape[2] - 1 ? z - (z | 0) : 0;
  const first = (x | 0) + (y | 0) * width + (z | 0) * area;
  const near = bilinear(levels, first, u, v, width);
  return low + step * (w ? near + w * (bilinear(levels, first + area, u, v, width) - near) : near);
}

/** @param {Uint16Array} levels @param {number} at @param {number} u @param {number} v @param {number} width */
function bilinear(levels, at, u, v, width) {
  const right = u ? 1 : 0;
  const below = v ? at + width : at;
  const upper = levels[at] + u * (levels[at + right] - levels[at]);
  return upper + v * (levels[below] + u * (levels[below + right] - levels[below]) - upper);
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

/**
 * The part of a patch that reaches a dose, with a border of one voxel.
 * @param {Float32Array} values @param {Patch} patch @param {number} gy
 */
export function reaching(values, patch, gy) {
  let [left, top, right, bottom] = [patch.width, patch.height, 0, 0];
  for (let y = 0; y < patch.height; y++) {
    for (let x = 0; x < patch.width; x++) {
      if (!(values[y * patch.width + x] >= gy)) continue;
      left = Math.min(left, Math.max(x - 1, 0));
      top = Math.min(top, Math.max(y - 1, 0));
      right = Math.max(right, Math.min(x + 2, patch.width));
      bottom = Math.min(y + 2, patch.height);
    }
  }
  const [width, height] = [Math.max(right - left, 0), Math.max(bottom - top, 0)];
  const part = new Float32Array(width * height);
  for (let y = 0, at = top * patch.width + left; y < height; y++, at += patch.width)
    part.set(values.subarray(at, at + width), y * width);
  return { values: part, patch: { left: patch.left + left, top: patch.top + top, width, height } };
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
