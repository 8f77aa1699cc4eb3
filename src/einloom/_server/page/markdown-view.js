// Shows Markdown that grows. Only its unfinished end is parsed again, and elements are changed in place, so that a
// long answer stays cheap and what the reader has selected, focused or scrolled stays as it is.

import { fromTemplate, setText, updateTextNode } from "./dom.js";
import { parseBlocks } from "./markdown-blocks.js";

// The last line is still being written, and can turn the one before it into a heading or the head of a table.
const UNSETTLED_LINES = 2;

// What each element was made as. Its children may change, but any other difference calls for a new element.
const shapes = new WeakMap();

export class MarkdownView {
  #root;
  #text = "";
  #settledCharacters = 0;
  #settledBlocks = 0;

  constructor(root) {
    this.#root = root;
  }

  show(text) {
    if (text === this.#text) return;
    if (!text.startsWith(this.#text)) {
      this.#settledCharacters = 0;
      this.#settledBlocks = 0;
    }
    this.#text = text;

    const rawLines = text.slice(this.#settledCharacters).split("\n");
    const lines = rawLines.map((line) => (line.endsWith("\r") ? line.slice(0, -1) : line));
    const blocks = parseBlocks(lines);
    const nodes = blocks.map((block) => block.node);
    updateChildren(this.#root, nodes, this.#settledBlocks);
    this.#settle(blocks, rawLines);
  }

  /** A block can no longer change once the start of a later one is certain. */
  #settle(blocks, rawLines) {
    const lastCertain = blocks.findLastIndex((block) => block.start < rawLines.length - UNSETTLED_LINES);
    if (lastCertain <= 0) return;
    this.#settledBlocks += lastCertain;
    for (const line of rawLines.slice(0, blocks[lastCertain].start)) this.#settledCharacters += line.length + 1;
  }
}

function updateChildren(parent, nodes, skipped = 0) {
  let existing = parent.childNodes[skipped] ?? null;
  for (const node of nodes) {
    const fits = existing !== null && shapes.get(existing) === shapeOf(node);
    const child = fits ? existing : create(node);
    fill(child, node);
    if (existing === null) parent.append(child);
    else if (!fits) existing.replaceWith(child);
    existing = child.nextSibling;
  }
  while (existing !== null) {
    const surplus = existing;
    existing = existing.nextSibling;
    surplus.remove();
  }
}

function shapeOf(node) {
  if (typeof node === "string") return "text";
  return node.attributes === undefined ? node.tag : node.tag + JSON.stringify(node.attributes);
}

function create(node) {
  let child;
  if (typeof node === "string") {
    child = document.createTextNode("");
  } else if (node.tag === "pre") {
    child = fromTemplate("code-block");
  } else {
    child = document.createElement(node.tag);
    for (const [name, value] of Object.entries(node.attributes ?? {})) child.setAttribute(name, value);
  }
  shapes.set(child, shapeOf(node));
  return child;
}

function fill(child, node) {
  if (typeof node === "string") {
    updateTextNode(child, node);
  } else if (node.tag === "pre") {
    setText(child.querySelector(".language"), node.language);
    setText(child.querySelector("code"), node.code);
  } else {
    updateChildren(child, node.children);
  }
}
