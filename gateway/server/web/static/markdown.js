// Renders Markdown blocks as DOM nodes. There is no HTML pass: tags in the text stay text.

import { copyButton, el } from "./dom.js";
import { inline } from "./inline.js";

const FENCE = /^( *)(`{3,}|~{3,})([^`]*)$/;
const HEADING = /^(#{1,6}) (.*)/;
const RULE = /^ {0,3}([-*_])( *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^(?<indent> *)(?:[-*+]|(?<number>\d{1,9})[.)]) +/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[ |:-]+$/;
const INDENTED = /^( {4}|\t)/;
const INDENTED_RUN = /((?:\n(?: {4}|\t).*)+)/;
const MAX_DEPTH = 12;

export function markdown(text) {
  return blocks(text.split(/\r?\n/), 0);
}

function blocks(lines, depth) {
  if (depth > MAX_DEPTH) return [el("p", {}, lines.join("\n"))];
  const nodes = [];
  let at = skipWhile(lines, 0, isBlank);
  while (at < lines.length) {
    const read = readerFor(lines, at);
    const [node, end] = read(lines, at, depth + 1);
    nodes.push(node);
    at = skipWhile(lines, end, isBlank);
  }
  return nodes;
}

/** A reader takes the lines and a position, and returns a node and the position after it. */
function readerFor(lines, at) {
  if (INDENTED.test(lines[at]) && !FENCE.test(lines[at])) return indentedCode;
  return markedBlockReader(lines, at) ?? paragraph;
}

/** Returns the reader for a block that starts with a mark, and so ends a paragraph, or null. */
function markedBlockReader(lines, at) {
  const line = lines[at];
  if (FENCE.test(line)) return fencedCode;
  if (HEADING.test(line)) return heading;
  if (RULE.test(line)) return rule;
  if (QUOTE.test(line)) return quote;
  if (ITEM.test(line)) return list;
  if (line.includes("|") && TABLE_RULE.test(lines[at + 1] ?? "")) return table;
  return null;
}

function skipWhile(lines, at, belongs) {
  while (at < lines.length && belongs(lines[at], at)) at++;
  return at;
}

const isBlank = (line) => !line.trim();
const indentOf = (line) => line.length - line.trimStart().length;
const outdent = (line, most) => line.slice(Math.min(indentOf(line), most));

function paragraph(lines, at) {
  const continues = (line, index) => !isBlank(line) && !markedBlockReader(lines, index);
  const end = skipWhile(lines, at + 1, continues);
  // Every second run is indented lines: code that came without a fence, which stays as it is.
  const runs = lines.slice(at, end).join("\n").split(INDENTED_RUN);
  const children = runs.flatMap((run, index) => (index % 2 === 1 ? run : inline(run)));
  return [el("p", { dir: "auto" }, children), end];
}

function heading(lines, at) {
  const [, marks, text] = lines[at].match(HEADING);
  // The page's own headings are the first two levels.
  const level = Math.min(marks.length + 2, 6);
  return [el(`h${level}`, { dir: "auto" }, inline(text)), at + 1];
}

function rule(lines, at) {
  return [el("hr"), at + 1];
}

/** A fence that is still open, as in mid-stream, runs to the end. */
function fencedCode(lines, at) {
  const [, indent, fence, language] = lines[at].match(FENCE);
  const closes = (line) => line.trim().startsWith(fence) && /^[`~]+$/.test(line.trim());
  const end = skipWhile(lines, at + 1, (line) => !closes(line));
  const code = lines.slice(at + 1, end).map((line) => outdent(line, indent.length));
  return [codeBlock(code.join("\n"), language.trim()), end + 1];
}

function indentedCode(lines, at) {
  const end = skipWhile(lines, at, (line) => INDENTED.test(line) || isBlank(line));
  return [codeBlock(lines.slice(at, end).join("\n").trimEnd(), ""), end];
}

function codeBlock(text, language) {
  const caption = el("div", {}, el("span", {}, language), copyButton(text));
  const code = el("pre", { tabindex: 0 }, el("code", {}, text));
  return el("div", { class: "code" }, caption, code);
}

function quote(lines, at, depth) {
  const end = skipWhile(lines, at, (line) => QUOTE.test(line));
  const inner = lines.slice(at, end).map((line) => line.replace(QUOTE, ""));
  return [el("blockquote", {}, blocks(inner, depth)), end];
}

function list(lines, at, depth) {
  const { indent, number: start } = lines[at].match(ITEM).groups;
  const isOrdered = start !== undefined;
  const node = isOrdered ? el("ol", { start }) : el("ul");
  const isInItem = (line) => isBlank(line) || indentOf(line) >= indent.length + 2;
  while (at < lines.length) {
    const marker = lines[at].match(ITEM);
    if (!marker) break;
    const { number } = marker.groups;
    if ((number !== undefined) !== isOrdered) break;

    const end = skipWhile(lines, at + 1, isInItem);
    const width = marker[0].length;
    const rest = lines.slice(at + 1, end).map((line) => outdent(line, width));
    const children = blocks([lines[at].slice(width), ...rest], depth);
    // An item keeps the number that the model gave it.
    const isOutOfOrder = isOrdered && Number(number) !== Number(start) + node.children.length;
    node.append(el("li", { value: isOutOfOrder ? number : null }, children));
    at = end;
  }
  return [node, at];
}

function table(lines, at) {
  const alignments = cellsOf(lines[at + 1]).map(alignmentOf);
  function row(tag, line) {
    const cells = cellsOf(line).map((text, column) => el(tag, { class: alignments[column] }, inline(text)));
    return el("tr", {}, cells);
  }
  const end = skipWhile(lines, at + 2, (line) => line.includes("|"));
  const head = el("thead", {}, row("th", lines[at]));
  const body = el("tbody", {}, lines.slice(at + 2, end).map((line) => row("td", line)));
  return [el("div", { class: "table", tabindex: 0 }, el("table", {}, head, body)), end];
}

/** Splits a row at the bars that are not escaped. */
function cellsOf(line) {
  const inner = line.trim().replace(/^\||(?<!\\)\|$/g, "");
  return inner.split(/(?<!\\)\|/).map((cell) => cell.trim().replaceAll("\\|", "|"));
}

function alignmentOf(dashes) {
  if (!dashes.endsWith(":")) return null;
  return dashes.startsWith(":") ? "center" : "end";
}
