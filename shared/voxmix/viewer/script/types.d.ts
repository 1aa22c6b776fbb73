// What viewer/data.py and viewer/pages.py write. Arrays have their first axis fastest.

/** A volume whose values are `low + step * level`, in slabs of `planes` planes. */
interface Values {
  shape: number[];
  low: number;
  high: number;
  step: number;
  planes: number;
  slabs: string[];
  /** Set by decode.js. */
  levels: Uint16Array;
}

interface Channel extends Values {
  name: string;
  isCt: boolean;
  window: number[];
}

interface Dose extends Values {
  /** Three rows that take the scan's indices to the dose's. */
  fromScan: number[][];
  /** The frames' places along the third axis, if they are uneven. */
  heights: number[] | null;
}

/** One set's organ, as a mask in the box at `start`. */
interface Contour {
  set: string;
  organ: string;
  start: number[];
  shape: number[];
  bits: string;
  /** Set by decode.js. */
  mask: Uint8Array;
}

interface Case {
  format: number;
  file: string;
  shape: number[];
  /** Three rows that take indices to RAS millimetres. */
  affine: number[][];
  sliceAxis: number;
  /** Each plane's number along that axis; null for an interpolated one. */
  numbers: (number | null)[];
  isSeries: boolean;
  isCut: boolean;
  channels: Channel[];
  sets: string[];
  organs: { name: string; colour: string }[];
  contours: Contour[];
  dose: Dose | null;
}

interface Entry {
  case: string;
  file: string;
  key: string;
  contours: number;
}

interface Listing {
  format: number;
  blinding: string;
  cases: Entry[];
}

/** A part of a slice: its first index and its size, across and down. */
interface Patch {
  left: number;
  top: number;
  width: number;
  height: number;
}

interface Window {
  receiveCase(scan: Case): void;
}
