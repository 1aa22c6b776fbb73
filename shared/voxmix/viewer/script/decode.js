// Reading a case's file.

/** Each character's digit. A tilde stands in for the backslash. */
const DIGITS = Int32Array.from({ length: 128 }, (_, code) => (code === 126 ? 92 : code) - 35);

/** The first character is no digit. @param {Uint8Array} codes */
function fromBase85(codes) {
  const words = new Int32Array((codes.length - 1) / 5);
  for (let index = 0, at = 1; index < words.length; index++, at += 5) {
    const high = DIGITS[codes[at + 2]] + 85 * (DIGITS[codes[at + 3]] + 85 * DIGITS[codes[at + 4]]);
    words[index] = Math.imul(high, 85 * 85) + 85 * DIGITS[codes[at + 1]] + DIGITS[codes[at]];
  }
  return words.buffer;
}

/**
 * Undoes `_packed` in data.py. Returns the part of `room` that it has filled.
 * @param {string} text @param {Uint8Array<ArrayBuffer>} room
 */
async function unpack(text, room) {
  const deflated = fromBase85(new TextEncoder().encode(text));
  const { readable, writable } = new DecompressionStream("deflate");
  const [reader, writer] = [readable.getReader(), writable.getWriter()];
  writer.write(new Uint8Array(deflated, 0, deflated.byteLength - Number(text[0])));
  writer.close();
  let filled = 0;
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    room.set(part.value, filled);
    filled += part.value.length;
  }
  return room.subarray(0, filled);
}

/** Undoes `_slab` in data.py. @param {Uint8Array} bytes @param {Uint16Array} levels @param {number[]} shape */
function restore(bytes, levels, [width, height]) {
  const small = new Int8Array(bytes.buffer, 0, levels.length);
  const large = new Int16Array(bytes.slice(levels.length).buffer);
  let taken = 0;
  for (let row = 0; row * width < levels.length; row++) {
    const hasAbove = row % height > 0;
    let sum = 0;
    for (let at = row * width, end = at + width; at < end; at++) {
      const error = small[at];
      sum += error === -128 ? large[taken++] : error;
      levels[at] = hasAbove ? levels[at - width] + sum : sum;
    }
  }
}

/** @param {Values} values */
async function unpackValues(values) {
  const [width, height, depth] = values.shape;
  const size = width * height * values.planes;
  values.levels = new Uint16Array(width * height * depth);
  const room = new Uint8Array(3 * Math.min(size, values.levels.length));
  for (const [index, slab] of values.slabs.splice(0).entries()) {
    restore(await unpack(slab, room), values.levels.subarray(index * size, (index + 1) * size), values.shape);
  }
}

/** @type {Map<string, Case>} */
const received = new Map();
window.receiveCase = (scan) => received.set(scan.file, scan);

/** @param {Entry} entry @param {number} format */
export async function loadCase(entry, format) {
  const script = document.createElement("script");
  await new Promise((done) => {
    script.onload = script.onerror = done;
    script.src = `${entry.file}?${entry.key}`;
    document.head.append(script);
  });
  script.remove();
  const scan = received.get(entry.file);
  received.delete(entry.file);
  if (scan?.format !== format) {
    throw new Error(`${entry.file} is missing, damaged or of another version. Copy the viewer's whole folder.`);
  }
  await Promise.all([
    ...[...scan.channels, ...(scan.dose ? [scan.dose] : [])].map(unpackValues),
    ...scan.contours.map(async (contour) => {
      const [width, height, depth] = contour.shape;
      contour.mask = await unpack(contour.bits, new Uint8Array(Math.ceil((width * height * depth) / 8)));
    }),
  ]);
  return scan;
}
