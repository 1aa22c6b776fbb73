// Marching squares, for contours and isodose lines.

/**
 * The lines on which a patch's values cross `level`, in the plane's indices, and their highest point.
 * A mask's lines are closed round the patch. A dose's stop at its border, and where the dose is NaN.
 * @param {Uint8Array | Float32Array} values @param {Patch} patch @param {number} level
 */
export function trace(values, { left, top, width, height }, level) {
  const row = width + 2;
  const inside = new Uint8Array(row * (height + 2));
  for (let y = 0; y < height; y++) {
    for (let x = 0; x < width; x++) inside[(y + 1) * row + x + 1] = values[y * width + x] >= level ? 1 : 0;
  }

  // The edge from the node n to its right is 2n, and that below it 2n + 1. A line has the inside on its left.
  /** @type {Map<number, number>} */
  const next = new Map();
  for (let node = 0; node < inside.length - row - 1; node++) {
    const count = inside[node] + inside[node + 1] + inside[node + row] + inside[node + row + 1];
    if (count === 0 || count === 4) continue;
    const corners = [inside[node], inside[node + 1], inside[node + row + 1], inside[node + row]];
    const edges = [2 * node, 2 * node + 3, 2 * (node + row), 2 * node + 1];
    for (let side = 0; side < 4; side++) {
      if (corners[side] || !corners[(side + 1) % 4]) continue;
      let exit = (side + 1) % 4;
      while (corners[(exit + 1) % 4]) exit = (exit + 1) % 4;
      next.set(edges[side], edges[exit]);
    }
  }

  const value = (/** @type {number} */ x, /** @type {number} */ y) =>
    x < 0 || y < 0 || x >= width || y >= height ? NaN : values[y * width + x];
  const path = new Path2D();
  /** @type {{x: number, y: number} | null} */
  let peak = null;
  const isMask = values instanceof Uint8Array;
  /** @param {number} edge */
  const crossing = (edge) => {
    const [column, line, down] = [((edge >> 1) % row) - 1, Math.floor((edge >> 1) / row) - 1, edge & 1];
    const here = value(column, line);
    const share = isMask ? 0.5 : (level - here) / (value(column + 1 - down, line + down) - here);
    return Number.isNaN(share) ? null : { x: left + column + share * (1 - down), y: top + line + share * down };
  };
  for (const first of next.keys()) {
    let isDrawing = false;
    for (let /** @type {number | undefined} */ edge = first; edge !== undefined; ) {
      const point = crossing(edge);
      if (point) path[isDrawing ? "lineTo" : "moveTo"](point.x, point.y);
      if (point && (!peak || point.y < peak.y)) peak = point;
      isDrawing = point !== null;
      /** @type {number | undefined} */
      const following = next.get(edge);
      next.delete(edge);
      edge = following;
    }
  }
  return { path, peak };
}
