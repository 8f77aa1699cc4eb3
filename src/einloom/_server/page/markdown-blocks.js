// Parses lines of Markdown into blocks: paragraphs, headings, code, lists, quotes, tables, rules.
//
// Nodes are those of markdown-inlines.js, and {tag: "pre", language, code}. Models indent loosely, so indentation is
// read more forgivingly than in CommonMark.

import { parseInlines } from "./markdown-inlines.js";

// Beyond these, the marks are shown as text.
const DEEPEST_NESTING = 12;
const MOST_COLUMNS = 64;

const TAB_WIDTH = 4;
const CODE_INDENT = 4;

const FENCE = /^\s*(`{3,}(?=[^`]*$)|~{3,})/;
const HEADING = /^\s*(#{1,6})\s/;
const UNDERLINE = /^\s*(={3,}|-{3,})\s*$/;
const QUOTE = /^\s*> ?/;
const LIST_MARKER = /^\s*(?:[-*+•]|(\d{1,9})[.)])(?:\s+|$)/;
const COLUMN_RULE = /^:?-+:?$/;

// Each takes (lines, start, depth), and gives {node, end} if its kind of block starts there. The first to do so wins.
const READERS = [readFence, readHeading, readRule, readQuote, readList, readTable, readIndentedCode, readParagraph];

/** The blocks of `lines`, each as {node, start}, where `start` is the index of its first line. */
export function parseBlocks(lines, depth = 0) {
  const blocks = [];
  let start = 0;
  while (start < lines.length) {
    if (isBlank(lines[start])) {
      start += 1;
    } else {
      const { node, end } = readBlock(lines, start, depth);
      blocks.push({ node, start });
      start = end;
    }
  }
  return blocks;
}

function readBlock(lines, start, depth) {
  for (const read of READERS) {
    const block = read(lines, start, depth);
    if (block !== null) return block;
  }
}

function parseNested(lines, depth) {
  return parseBlocks(lines, depth + 1).map((block) => block.node);
}

/** Code between fences. While an answer is being written the closing fence may be yet to come. */
function readFence(lines, start) {
  const opening = FENCE.exec(lines[start]);
  if (opening === null) return null;
  const language = lines[start].slice(opening[0].length).trim().split(/\s/, 1)[0];
  const indent = indentOf(lines[start]);
  let end = start + 1;
  while (end < lines.length && !closesFence(lines[end], opening[1], indent)) end += 1;
  const code = lines.slice(start + 1, end).map((line) => dedent(line, indent));
  return { node: { tag: "pre", language, code: code.join("\n") }, end: end + 1 };
}

function closesFence(line, fence, fenceIndent) {
  const marks = line.trim();
  const isFence = marks.startsWith(fence) && marks === fence[0].repeat(marks.length);
  return isFence && indentOf(line) < fenceIndent + CODE_INDENT;
}

function readIndentedCode(lines, start, depth) {
  if (depth > 0 || indentOf(lines[start]) < CODE_INDENT) return null;
  let end = start;
  while (end < lines.length && (isBlank(lines[end]) || indentOf(lines[end]) >= CODE_INDENT)) end += 1;
  const code = lines.slice(start, end).map((line) => dedent(line, CODE_INDENT));
  return { node: { tag: "pre", language: "", code: code.join("\n").trimEnd() }, end };
}

function readHeading(lines, start) {
  const marks = HEADING.exec(lines[start]);
  if (marks === null) return null;
  const text = lines[start].slice(marks[0].length).trim();
  const withoutClosingMarks = text.replace(/\s#+$/, "");
  return { node: heading(marks[1].length, withoutClosingMarks), end: start + 1 };
}

function heading(level, text) {
  // One level down, as the page has an h1 of its own.
  return { tag: `h${Math.min(level + 1, 6)}`, children: parseInlines(text) };
}

function readRule(lines, start) {
  return isRule(lines[start]) ? { node: { tag: "hr", children: [] }, end: start + 1 } : null;
}

function isRule(line) {
  const marks = line.trim();
  return /^[-*_]/.test(marks) && /^(?:-{3,}|\*{3,}|_{3,})$/.test(marks.replaceAll(" ", ""));
}

function readQuote(lines, start, depth) {
  if (depth >= DEEPEST_NESTING || !QUOTE.test(lines[start])) return null;
  let end = start;
  while (end < lines.length && QUOTE.test(lines[end])) end += 1;
  const quoted = lines.slice(start, end).map((line) => line.replace(QUOTE, ""));
  return { node: { tag: "blockquote", children: parseNested(quoted, depth) }, end };
}

function readList(lines, start, depth) {
  const first = listMarker(lines[start]);
  if (depth >= DEEPEST_NESTING || first === null) return null;
  const items = [];
  let end = start;
  let marker = first;
  while (marker !== null && marker.isNumbered === first.isNumbered) {
    const item = readItemLines(lines, end, marker);
    items.push({ tag: "li", children: parseNested(item.lines, depth) });
    end = item.end;
    marker = listMarker(lines[end] ?? "");
  }
  if (!first.isNumbered) return { node: { tag: "ul", children: items }, end };
  return { node: { tag: "ol", children: items, attributes: { start: first.number } }, end };
}

function listMarker(line) {
  const match = LIST_MARKER.exec(line);
  if (match === null || isRule(line)) return null;
  return { indent: indentOf(line), text: match[0], number: match[1], isNumbered: match[1] !== undefined };
}

/** The lines that belong to a list item, without its marker and indentation. */
function readItemLines(lines, start, marker) {
  const contentIndent = marker.indent + marker.text.trimStart().length;
  const itemLines = [lines[start].slice(marker.text.length)];
  let end = start + 1;
  for (; end < lines.length; end += 1) {
    const line = lines[end];
    const isIndented = indentOf(line) >= marker.indent + 2;
    const followsText = !isBlank(itemLines.at(-1)) && !FENCE.test(itemLines.at(-1));
    const belongs = isBlank(line) || isIndented || (followsText && !startsBlock(lines, end));
    if (!belongs) break;
    itemLines.push(dedent(line, contentIndent));
  }
  return { lines: itemLines, end };
}

function readTable(lines, start) {
  const alignments = columnAlignments(lines, start);
  if (alignments === null) return null;
  let end = start + 2;
  while (end < lines.length && lines[end].includes("|")) end += 1;
  const head = { tag: "thead", children: [tableRow(lines[start], "th", alignments)] };
  const body = { tag: "tbody", children: lines.slice(start + 2, end).map((line) => tableRow(line, "td", alignments)) };
  const table = { tag: "table", children: [head, body] };
  return { node: { tag: "div", children: [table], attributes: { class: "table" } }, end };
}

/** The alignment of each column if a table starts at this line, and otherwise null. */
function columnAlignments(lines, start) {
  if (!lines[start].includes("|") || !lines[start + 1]?.includes("|")) return null;
  const rules = splitCells(lines[start + 1]);
  if (rules.length > MOST_COLUMNS || !rules.every((rule) => COLUMN_RULE.test(rule))) return null;
  if (rules.length !== splitCells(lines[start]).length) return null;
  return rules.map((rule) => {
    if (!rule.endsWith(":")) return "start";
    return rule.startsWith(":") ? "center" : "end";
  });
}

function tableRow(line, tag, alignments) {
  const texts = splitCells(line);
  // Cells beyond the last column join it, so that no text goes missing.
  if (texts.length > alignments.length) texts.push(texts.splice(alignments.length - 1).join(" | "));
  const cells = texts.map((text, column) => {
    return { tag, children: parseInlines(text), attributes: { class: `align-${alignments[column]}` } };
  });
  return { tag: "tr", children: cells };
}

function splitCells(line) {
  const cells = line.trim().split(/(?<!\\)\|/);
  if (cells[0] === "") cells.shift();
  if (cells.length > 1 && cells.at(-1) === "") cells.pop();
  return cells.map((cell) => cell.trim().replaceAll("\\|", "|"));
}

function readParagraph(lines, start) {
  let end = start + 1;
  while (end < lines.length && !endsParagraph(lines, end)) end += 1;
  const trimmed = lines.slice(start, end).map((line) => line.trim());
  const underline = UNDERLINE.exec(lines[end] ?? "");
  if (underline !== null && trimmed.length === 1) {
    return { node: heading(underline[1][0] === "=" ? 1 : 2, trimmed[0]), end: end + 1 };
  }
  return { node: { tag: "p", children: parseInlines(trimmed.join("\n")) }, end };
}

function endsParagraph(lines, index) {
  return isBlank(lines[index]) || UNDERLINE.test(lines[index]) || startsBlock(lines, index);
}

function startsBlock(lines, index) {
  const hasMark = [FENCE, HEADING, QUOTE, LIST_MARKER].some((mark) => mark.test(lines[index]));
  return hasMark || isRule(lines[index]) || columnAlignments(lines, index) !== null;
}

function isBlank(line) {
  return line.trim() === "";
}

/** How many characters of leading space make up at most `limit` columns, and how many columns they make. */
function measureIndent(line, limit) {
  let characters = 0;
  let columns = 0;
  while (columns < limit && (line[characters] === " " || line[characters] === "\t")) {
    columns += line[characters] === "\t" ? TAB_WIDTH : 1;
    characters += 1;
  }
  return { characters, columns };
}

function indentOf(line) {
  return measureIndent(line, Infinity).columns;
}

function dedent(line, columns) {
  return line.slice(measureIndent(line, columns).characters);
}
