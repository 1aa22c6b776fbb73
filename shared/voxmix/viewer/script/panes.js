// The three linked planes: what part each shows, and what the pointer does there.

import { roundBelow } from "viewer/dose.js";
import { boxOf, clamp, layOut, PLANES, position, sliceName, spacing, voxelAt } from "viewer/geometry.js";
import { paintSlice } from "viewer/paint.js";
import { changed, input, painters, shownContours, state } from "viewer/state.js";

/** The indices in the middle of every pane, and the size in mm that each axis has room for. */
const camera = { middle: [0, 0, 0], size: [1, 1, 1], isWhole: true };

/** Show all of some contours with a margin, or without any the whole scan. @param {Case} scan @param {Contour[]} contours */
export function frame(scan, contours) {
  const { start, shape } = contours.length ? boxOf(contours) : { start: [0, 0, 0], shape: scan.shape };
  const whole = scan.shape.map((side, axis) => side * spacing(scan, axis));
  camera.size = shape.map((side, axis) => Math.min(Math.max(side * spacing(scan, axis) + 70, 150), whole[axis]));
  camera.middle = start.map((first, axis) => {
    const half = camera.size[axis] / spacing(scan, axis) / 2;
    return clamp(first + shape[axis] / 2, half, scan.shape[axis] - half) - 0.5;
  });
  camera.isWhole = !contours.length;
  changed();
}

/** @param {Case} scan */
export const toggleFit = (scan) => frame(scan, camera.isWhole ? shownContours(scan) : []);

/** Zoom all planes, and keep the voxel `fixed` where it is. @param {number} factor @param {number[]} fixed */
export function zoom(factor, fixed = state.cursor) {
  const largest = Math.max(...camera.size);
  const shrink = clamp(largest / factor, 5, 4000) / largest;
  camera.size = camera.size.map((mm) => mm * shrink);
  camera.middle = camera.middle.map((index, axis) => fixed[axis] + (index - fixed[axis]) * shrink);
  changed();
}

/** @param {Case} scan @param {number} axis @param {number} slices */
export function scroll(scan, axis, slices) {
  state.cursor[axis] = clamp(state.cursor[axis] + slices, 0, scan.shape[axis] - 1);
  if (state.pointer) state.pointer[axis] = state.cursor[axis];
  changed();
}

/** @param {number} axis */
export function enlarge(axis) {
  for (const pane of panes) pane.root.classList.toggle("large", pane.axis === axis);
  state.active = axis;
}

class Pane {
  /** @param {number} axis the one that it cuts */
  constructor(axis) {
    this.axis = axis;
    this.root = input(PLANES[axis].name.toLowerCase());
    this.canvas = /** @type {HTMLCanvasElement} */ (this.part("canvas"));
    this.slider = /** @type {HTMLInputElement} */ (this.part("input"));
    /** From the plane's indices to CSS pixels. */
    this.matrix = new DOMMatrix();
    this.size = new DOMRectReadOnly();
    /** All that the canvas was last drawn from. */
    this.painted = "";
    /** The part of a slice that a touchpad has scrolled. */
    this.scrolled = 0;

    const stage = this.part(".stage");
    stage.onwheel = (event) => state.scan && this.wheel(state.scan, event);
    stage.onpointerdown = (event) => {
      event.preventDefault();
      if (document.activeElement instanceof HTMLElement) document.activeElement.blur();
      stage.setPointerCapture(event.pointerId);
      if (state.scan) this.point(state.scan, event);
    };
    stage.onpointermove = (event) => state.scan && this.point(state.scan, event);
    stage.onpointerleave = () => {
      state.pointer = null;
      state.active = panes.findIndex((pane) => pane.root.classList.contains("large"));
      changed();
    };
    stage.oncontextmenu = (event) => event.preventDefault();
    stage.ondblclick = this.part(".enlarge").onclick = () => enlarge(axis);
    this.slider.oninput = () => state.scan && scroll(state.scan, axis, Number(this.slider.value) - state.cursor[axis]);
    new ResizeObserver(([{ contentRect }]) => {
      this.size = contentRect;
      changed();
    }).observe(stage);
  }

  /** @param {string} selector */
  part(selector) {
    return /** @type {HTMLElement} */ (this.root.querySelector(selector));
  }

  /** Writing the same text again would cost a new layout. @param {string} selector @param {string} text */
  write(selector, text) {
    if (this.part(selector).textContent !== text) this.part(selector).textContent = text;
  }

  /** The indices at a pixel of the canvas. @param {number} x @param {number} y */
  indices(x, y) {
    const place = this.matrix.inverse().transformPoint({ x, y });
    return voxelAt(this.axis, state.cursor[this.axis], place.x, place.y);
  }

  /** @param {Case} scan @param {WheelEvent} event */
  wheel(scan, event) {
    event.preventDefault();
    const isNotch = event.deltaMode > 0 || Math.abs(event.deltaY) >= 40;
    const steps = isNotch ? Math.sign(event.deltaY) : event.deltaY / 15;
    if (event.ctrlKey || event.metaKey) return zoom(1.2 ** -steps, this.indices(event.offsetX, event.offsetY));
    this.scrolled = isNotch ? steps : (this.scrolled % 1) + steps;
    scroll(scan, this.axis, Math.trunc(this.scrolled));
  }

  /** The pointer has moved, or a button has gone down. @param {Case} scan @param {PointerEvent} event */
  point(scan, event) {
    const here = this.indices(event.offsetX, event.offsetY);
    const voxel = here.map((index, axis) => clamp(Math.round(index), 0, scan.shape[axis] - 1));
    state.pointer = voxel.every((index, axis) => index === Math.round(here[axis])) ? voxel : null;
    state.active = this.axis;
    const { buttons, movementX, movementY } = event;
    const tool = buttons & 2 ? "window" : buttons & 4 || event.shiftKey ? "pan" : input("tool").value;
    if (buttons && tool === "locate") state.cursor = [...voxel];
    if (buttons && tool === "zoom") zoom(1.005 ** -movementY);
    if (buttons && tool === "pan") {
      const before = this.indices(event.offsetX - movementX, event.offsetY - movementY);
      camera.middle = camera.middle.map((index, axis) => index + before[axis] - here[axis]);
    }
    if (buttons && tool === "window" && scan.channels.length) {
      const [black, white] = state.windows[state.channel];
      const half = Math.max(((white - black) / 2) * 1.005 ** movementX, scan.channels[state.channel].step);
      const level = (black + white) / 2 + (half * movementY) / 200;
      state.windows[state.channel] = [level - half, level + half];
    }
    changed();
  }

  /** @param {Case} scan @param {string} look all that decides the picture, apart from the plane and the camera */
  paint(scan, look) {
    const { axis, canvas } = this;
    const { name, across, down } = PLANES[axis];
    const { matrix, sides, isOblique } = layOut(scan, axis);
    const { width, height } = this.size;
    if (!width || !height) return;
    const scale = Math.min(width / camera.size[across], height / camera.size[down]);
    const centred = new DOMMatrix().translate(width / 2, height / 2).scale(scale);
    this.matrix = centred.multiply(matrix).translate(-camera.middle[across], -camera.middle[down]);
    const plane = state.cursor[axis];
    const key = String([look, plane, this.matrix, width, height, devicePixelRatio]);
    const pen = canvas.getContext("2d", { alpha: false, willReadFrequently: true });
    if (pen && key !== this.painted) {
      const size = { width: Math.round(width * devicePixelRatio), height: Math.round(height * devicePixelRatio) };
      if (canvas.width !== size.width || canvas.height !== size.height) Object.assign(canvas, size);
      paintSlice(pen, this.matrix, scan, axis);
      this.painted = key;
    }

    const cross = this.matrix.transformPoint({ x: state.cursor[across], y: state.cursor[down] });
    const arms = [1, -1].flatMap((sign) =>
      [
        [sign, 0],
        [0, sign],
      ].map(([x, y]) => `M${cross.x + 9 * x} ${cross.y + 9 * y}l${22 * x} ${22 * y}`),
    );
    this.part("path").setAttribute("d", state.isBare ? "" : arms.join(""));
    for (const [side, letters] of Object.entries(sides)) this.write(`.${side}`, letters);
    const title = `${name}${isOblique ? ", oblique" : ""}${axis === scan.sliceAxis ? `, ${sliceName(scan, plane)}` : ""}`;
    this.write(".caption", `${title}\n${position(scan, state.cursor)[axis]} mm`);
    const mm = roundBelow(110 / scale);
    this.write(".ruler", `${Number(mm.toPrecision(1))} mm`);
    this.part(".ruler").style.width = `${mm * scale}px`;
    if (this.slider.max !== String(scan.shape[axis] - 1)) this.slider.max = String(scan.shape[axis] - 1);
    if (this.slider.valueAsNumber !== plane) this.slider.valueAsNumber = plane;
  }
}

export const panes = [0, 1, 2].map((axis) => new Pane(axis));

painters.push((scan) => {
  const switches = [...document.querySelectorAll("aside input")].map((box) => {
    return box instanceof HTMLInputElement && [box.checked, box.value];
  });
  const chosen = [state.chosen?.set, state.chosen?.organ, input("rating").hasAttribute("open")];
  const look = JSON.stringify([
    scan.file,
    panes.map((pane) => pane.root.className),
    state.channel,
    state.windows,
    state.isBare,
    switches,
    chosen,
  ]);
  for (const pane of panes) pane.paint(scan, look);
});
