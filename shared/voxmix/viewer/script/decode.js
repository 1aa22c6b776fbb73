// Reading a case's file.

/** Undoes `_packed` in data.py. @param {string} text */
async function unpack(text) {
  const codes = new TextEncoder().encode(text);
  const words = new Uint32Array((codes.length - 1) / 5);
  for (let index = 0; index < words.length; index++) {
    let word = 0;
    for (let at = 5 * index + 5; at > 5 * index; at--) {
      word = (Math.imul(word, 85) + (codes[at] === 126 ? 92 : codes[at]) - 35) | 0;
    }
    words[index] = word;
  }
  const deflated = new Uint8Array(words.buffer, 0, words.byteLength - Number(text[0]));
  const inflated = new Response(deflated).body?.pipeThrough(new DecompressionStream("deflate"));
  return new Response(inflated).arrayBuffer();
}

/** Undoes `_slab` in data.py. @param {ArrayBuffer} buffer @param {Uint16Array} levels @param {number[]} shape */
function restore(buffer, levels, [width, height]) {
  const small = new Int8Array(buffer, 0, levels.length);
  const large = new Int16Array(buffer.slice(levels.length));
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
  for (const [index, slab] of values.slabs.splice(0).entries()) {
    restore(await unpack(slab), values.levels.subarray(index * size, (index + 1) * size), values.shape);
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
      contour.mask = new Uint8Array(await unpack(contour.bits));
    }),
  ]);
  return scan;
}
