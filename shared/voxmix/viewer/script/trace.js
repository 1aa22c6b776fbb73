// Marching squares, for contours and isodose lines.

/**
 * The closed lines on which a patch's values cross `level`, in the plane's indices, and their highest point.
 * A line ends half a voxel beyond the patch, and half a voxel short of a value that is NaN.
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
  for (const first of next.keys()) {
    for (let edge = first; next.has(edge); ) {
      const [column, line, down] = [((edge >> 1) % row) - 1, Math.floor((edge >> 1) / row) - 1, edge & 1];
      const ratio = (level - value(column, line)) / (value(column + 1 - down, line + down) - value(column, line));
      const share = Number.isNaN(ratio) ? 0.5 : ratio;
      const [x, y] = [left + column + share * (1 - down), top + line + share * down];
      if (edge === first) path.moveTo(x, y);
      else path.lineTo(x, y);
      if (!peak || y < peak.y) peak = { x, y };
      const following = next.get(edge) ?? first;
      next.delete(edge);
      edge = following;
    }
    path.closePath();
  }
  return { path, peak };
}
