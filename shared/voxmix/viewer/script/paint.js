// Drawing one slice: the scan, the dose and the contours.

import { dosePlane, reaching, WASH, washIndex } from "viewer/dose.js";
import { PLANES, patchOf, strides } from "viewer/geometry.js";
import { coverage } from "viewer/masks.js";
import { element, input, setStyle, shownContours, state } from "viewer/state.js";
import { trace } from "viewer/trace.js";

const WASH_OPACITY = 0.3;
/** A slice with more organs than this names only the chosen one. */
const MOST_NAMES = 12;
const greys = { key: "", table: new Uint32Array(65536) };

/** Each level's pixel in a window. @param {Channel} channel @param {number[]} window */
function greyTable({ low, step }, [black, white]) {
  const key = String([low, step, black, white]);
  for (let level = 0; key !== greys.key && level < 65536; level++) {
    const grey = Math.round(255 * Math.min(Math.max((low + step * level - black) / (white - black), 0), 1));
    greys.table[level] = 0xff000000 | (grey * 0x010101);
  }
  greys.key = key;
  return greys.table;
}

/** @param {Case} scan @param {number} axis @param {Patch} patch */
function greyImage(scan, axis, { width, height }) {
  const image = new ImageData(width, height);
  const pixels = new Uint32Array(image.data.buffer).fill(0xff000000);
  const channel = scan.channels[state.channel];
  if (!channel) return image;
  const table = greyTable(channel, state.windows[state.channel]);
  const steps = strides(scan.shape);
  const [across, down, levels] = [steps[PLANES[axis].across], steps[PLANES[axis].down], channel.levels];
  for (let y = 0; y < height; y++) {
    const first = state.cursor[axis] * steps[axis] + y * down;
    for (let x = 0; x < width; x++) pixels[y * width + x] = table[levels[first + x * across]];
  }
  return image;
}

/** @param {Uint8ClampedArray} pixels @param {Dose} dose @param {Float32Array} doses */
function wash(pixels, dose, doses) {
  const least = Number(input("wash-from").value);
  for (let at = 0; at < doses.length; at++) {
    if (!(doses[at] >= least)) continue;
    const colour = WASH[washIndex(dose, doses[at])];
    for (let part = 0; part < 3; part++) pixels[4 * at + part] += WASH_OPACITY * (colour[part] - pixels[4 * at + part]);
  }
}

/** @typedef {ReturnType<typeof trace> & {colour: string, width: number, dashes: number[], name: string}} Line */

/** @param {Dose} dose @param {Float32Array} doses @param {Patch} patch @returns {Line[]} */
function isodoses(dose, doses, patch) {
  const levels = (input("levels").value.match(/\d*\.?\d+/g) ?? []).slice(0, 20).map(Number);
  let part = { values: doses, patch };
  return levels
    .sort((a, b) => a - b)
    .map((gy) => {
      part = reaching(part.values, part.patch, gy);
      const colour = `rgb(${WASH[washIndex(dose, gy)].map((light) => 70 + (185 * light) / 255)})`;
      return { ...trace(part.values, part.patch, gy), colour, width: 1, dashes: [], name: `${gy} Gy` };
    });
}

/** The chosen contour is the thickest, and lies on top while it is being rated. @param {Case} scan @param {number} axis */
function outlines(scan, axis) {
  const isRating = element("rating").hasAttribute("open");
  const contours = shownContours(scan).toSorted((a, b) =>
    isRating ? +(a === state.chosen) - +(b === state.chosen) : 0,
  );
  const lines = contours.map((contour) => {
    const patch = patchOf(contour, axis);
    const { dashes, colour } = setStyle(scan, contour.set);
    return {
      ...trace(coverage([contour], axis, state.cursor[axis], patch), patch, 0.5),
      colour: colour || (scan.organs.find(({ name }) => name === contour.organ)?.colour ?? ""),
      width: isRating && contour === state.chosen ? 3.5 : 2,
      dashes,
      name: contour.organ,
    };
  });
  return lines.filter((line) => line.peak);
}

/** Names go above their lines, unless another is there. @param {CanvasRenderingContext2D} pen @param {DOMMatrix} matrix @param {Line[]} lines */
function label(pen, matrix, lines) {
  /** @type {{x: number, y: number, half: number}[]} */
  const taken = [];
  Object.assign(pen, { font: "12px system-ui, sans-serif", textAlign: "center", lineWidth: 3, strokeStyle: "#000" });
  pen.setLineDash([]);
  for (const [name, namesakes] of Map.groupBy(lines, (line) => line.name)) {
    const peaks = namesakes.flatMap(({ peak }) => (peak ? [matrix.transformPoint(peak)] : []));
    if (!peaks.length) continue;
    const { x, y } = peaks.sort((a, b) => a.y - b.y)[0];
    const half = pen.measureText(name).width / 2 + 2;
    if (taken.some((other) => Math.abs(other.x - x) < other.half + half && Math.abs(other.y - y) < 13)) continue;
    taken.push({ x, y, half });
    pen.fillStyle = input("by-set").checked ? "#fff" : namesakes[0].colour;
    pen.strokeText(name, x, y - 5);
    pen.fillText(name, x, y - 5);
  }
}

const slices = PLANES.map(() => document.createElement("canvas"));

/**
 * `matrix` takes the plane's indices to the canvas, in CSS pixels.
 * @param {CanvasRenderingContext2D} pen @param {DOMMatrix} matrix @param {Case} scan @param {number} axis
 */
export function paintSlice(pen, matrix, scan, axis) {
  const patch = patchOf({ start: [0, 0, 0], shape: scan.shape }, axis);
  const [slice, image] = [slices[axis], greyImage(scan, axis, patch)];
  /** @type {Line[]} */
  let doseLines = [];
  if (scan.dose && !state.isBare && (input("wash").checked || input("lines").checked)) {
    const doses = dosePlane(scan.dose, axis, state.cursor[axis], patch);
    if (input("wash").checked) wash(image.data, scan.dose, doses);
    if (input("lines").checked) doseLines = isodoses(scan.dose, doses, patch);
  }
  if (slice.width !== patch.width || slice.height !== patch.height)
    Object.assign(slice, { width: patch.width, height: patch.height });
  slice.getContext("2d", { alpha: false })?.putImageData(image, 0, 0);
  const screen = new DOMMatrix().scale(devicePixelRatio);
  pen.reset();
  pen.setTransform(screen.multiply(matrix));
  pen.drawImage(slice, -0.5, -0.5);
  pen.setTransform(screen);
  pen.lineJoin = "round";

  const contours = state.isBare ? [] : outlines(scan, axis);
  // All dark edges come first. They keep a line visible on bone, and must not break another that it follows.
  for (const isEdge of [true, false]) {
    for (const line of [...doseLines, ...contours]) {
      const path = new Path2D();
      path.addPath(line.path, matrix);
      pen.setLineDash(line.dashes);
      pen.strokeStyle = isEdge ? "#0008" : line.colour;
      pen.lineWidth = isEdge ? 1.8 * line.width : line.width;
      pen.stroke(path);
    }
  }
  const isCrowded = new Set(contours.map((line) => line.name)).size > MOST_NAMES;
  const named = contours.filter((line) => !isCrowded || line.name === state.chosen?.organ);
  if (input("names").checked && pen.canvas.closest(".large")) label(pen, matrix, [...named, ...doseLines.reverse()]);
}
