// Contours as masks: their slices, their middles, and where the sets disagree.

import { boxOf, PLANES, patchOf, spacing, strides, voxelAt } from "viewer/geometry.js";

/** @param {Contour} contour @param {number[]} voxel */
export function holds({ start, shape, mask }, voxel) {
  const inner = voxel.map((index, axis) => index - start[axis]);
  const bit = inner[0] + shape[0] * (inner[1] + shape[1] * inner[2]);
  return inner.every((index, axis) => index >= 0 && index < shape[axis]) && (mask[bit >> 3] >> (bit & 7)) & 1;
}

/**
 * How many of the contours hold each voxel of a patch, which must cover them.
 * @param {Contour[]} contours @param {number} axis @param {number} plane @param {Patch} patch
 */
export function coverage(contours, axis, plane, patch) {
  const counts = new Uint8Array(patch.width * patch.height);
  for (const contour of contours) {
    const depth = plane - contour.start[axis];
    if (depth < 0 || depth >= contour.shape[axis]) continue;
    const { left, top, width, height } = patchOf(contour, axis);
    const steps = strides(contour.shape);
    const [across, down] = [steps[PLANES[axis].across], steps[PLANES[axis].down]];
    for (let y = 0; y < height; y++) {
      const row = (top - patch.top + y) * patch.width + left - patch.left;
      for (let x = 0, bit = depth * steps[axis] + y * down; x < width; x++, bit += across) {
        counts[row + x] += (contour.mask[bit >> 3] >> (bit & 7)) & 1;
      }
    }
  }
  return counts;
}

/**
 * For each slice of some contours: how many voxels have from one to `most` of them, and how many have any.
 * @param {Contour[]} contours @param {number} axis @param {number} most
 */
function profile(contours, axis, most) {
  const box = boxOf(contours);
  const patch = patchOf(box, axis);
  return Array.from({ length: box.shape[axis] }, (_, depth) => {
    const plane = box.start[axis] + depth;
    const counts = coverage(contours, axis, plane, patch);
    const found = { plane, count: 0, any: 0, middle: [0, 0] };
    for (let at = 0; at < counts.length; at++) {
      if (!counts[at]) continue;
      found.any++;
      if (counts[at] > most) continue;
      found.count++;
      found.middle[0] += at % patch.width;
      found.middle[1] += Math.floor(at / patch.width);
    }
    /** The one of those voxels that is nearest to their middle. */
    const voxel = () => {
      const [middleX, middleY] = found.middle.map((sum) => sum / found.count);
      let best = { gap: Infinity, x: 0, y: 0 };
      coverage(contours, axis, plane, patch).forEach((count, at) => {
        const [x, y] = [at % patch.width, Math.floor(at / patch.width)];
        const gap = Math.hypot(x - middleX, y - middleY);
        if (count && count <= most && gap < best.gap) best = { gap, x, y };
      });
      return voxelAt(axis, plane, patch.left + best.x, patch.top + best.y);
    };
    return { ...found, voxel };
  });
}

/**
 * A voxel of the contours on their slice nearest to `plane`, by default the middle one.
 * @param {Case} scan @param {Contour[]} contours @param {number} [plane]
 */
export function middleOf(scan, contours, plane) {
  const slices = profile(contours, scan.sliceAxis, Infinity).filter((slice) => slice.count);
  const wanted = plane ?? slices[slices.length >> 1].plane;
  return slices.sort((a, b) => Math.abs(a.plane - wanted) - Math.abs(b.plane - wanted))[0].voxel();
}

/** Two places of one organ are at least this far apart, so that one fault is not named on every slice. */
const APART_MM = 10;

/**
 * The slices on which some of the sets have voxels of an organ that others lack, the worst first.
 * An area counts in proportion to its organ's width, so that a thin rim round a large organ does not lead.
 * @param {Case} scan @param {Contour[]} contours @param {number} sets
 */
export function disagreements(scan, contours, sets) {
  const axis = scan.sliceAxis;
  const voxelCm2 = (spacing(scan, PLANES[axis].across) * spacing(scan, PLANES[axis].down)) / 100;
  /** @type {{organ: string, plane: number, cm2: number, weight: number, voxel: () => number[]}[]} */
  const places = [];
  for (const [organ, ofOrgan] of Map.groupBy(contours, (contour) => contour.organ)) {
    const slices = profile(ofOrgan, axis, sets - 1).sort((a, b) => b.count - a.count);
    const width = Math.sqrt(Math.max(...slices.map((slice) => slice.any)));
    /** @type {number[]} */
    const taken = [];
    for (const { plane, count, voxel } of slices) {
      if (!count || taken.some((other) => Math.abs(other - plane) * spacing(scan, axis) < APART_MM)) continue;
      taken.push(plane);
      places.push({ organ, plane, cm2: count * voxelCm2, weight: count / width, voxel });
    }
  }
  return places.sort((a, b) => b.weight - a.weight);
}
