// Ratings. The browser stores each at once, under its case's key.

import { listing, tell } from "viewer/state.js";

export const GRADES = ["accept", "minor edit", "major edit", "reject"];

/** What the browser has refused to store. @type {Map<string, string>} */
const unstored = new Map();

/** @param {Entry} entry */
const storageKey = (entry) => `voxmix-ratings-${listing.format}-${listing.blinding}-${entry.key}`;

/** A case's ratings, each as its organ, its set and a grade from 1. @param {Entry} entry @returns {[string, string, number][]} */
export function ratingsOf(entry) {
  try {
    return JSON.parse(unstored.get(storageKey(entry)) ?? localStorage.getItem(storageKey(entry)) ?? "[]");
  } catch {
    return [];
  }
}

/** The grade 0 clears a rating. @param {Entry} entry @param {Contour} contour @param {number} grade */
export function rate(entry, { organ, set }, grade) {
  const others = ratingsOf(entry).filter((rating) => rating[0] !== organ || rating[1] !== set);
  const text = JSON.stringify(grade ? [...others, [organ, set, grade]] : others);
  try {
    localStorage.setItem(storageKey(entry), text);
    unstored.delete(storageKey(entry));
  } catch {
    unstored.set(storageKey(entry), text);
    tell("This browser does not store the ratings. Save the CSV before you close or reload the page.");
  }
}

window.addEventListener("beforeunload", (event) => unstored.size && event.preventDefault());

/** Text that looks like a formula gets an apostrophe, as in every table of voxmix. @param {string} text */
const cell = (text) => `"${/^\s*[=+\-@]/.test(text) ? "'" : ""}${text.replaceAll('"', '""')}"`;

export function saveRatings() {
  const rows = listing.cases.flatMap((entry) =>
    ratingsOf(entry).map(([organ, set, grade]) => [entry.case, organ, set, GRADES[grade - 1], listing.blinding]),
  );
  const lines = ["case,organ,set,rating,blinding", ...rows.map((row) => row.map(cell).join(","))];
  const href = URL.createObjectURL(new Blob([`\ufeff${lines.join("\r\n")}\r\n`], { type: "text/csv" }));
  Object.assign(document.createElement("a"), { href, download: "ratings.csv" }).click();
}
