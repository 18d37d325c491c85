// Markdown blocks as DOM nodes. There is no HTML pass: tags in the text stay text.

import { copyButton, el } from "./dom.js";
import { inline } from "./inline.js";

const FENCE = /^( *)(`{3,}|~{3,})([^`]*)$/;
const HEADING = /^(#{1,6}) (.*)/;
const RULE = /^ {0,3}([-*_])( *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[ |:-]+$/;
const INDENTED = /^( {4}|\t)/;
const MOST_DEPTH = 12;

export function markdown(text) {
  return blocks(text.split(/\r?\n/), 0);
}

/** Each reader takes the lines and a position, and returns a node and the position after it. */
function blocks(lines, depth) {
  if (depth > MOST_DEPTH) return [el("p", {}, lines.join("\n"))];
  const nodes = [];
  for (let at = 0; at < lines.length; ) {
    if (!lines[at].trim()) {
      at++;
      continue;
    }
    const isIndented = INDENTED.test(lines[at]) && !FENCE.test(lines[at]);
    const [node, next] = (isIndented ? indented : (readerFor(lines, at) ?? paragraph))(lines, at, depth + 1);
    nodes.push(node);
    at = next;
  }
  return nodes;
}

function readerFor(lines, at) {
  const line = lines[at];
  if (FENCE.test(line)) return code;
  if (HEADING.test(line)) return heading;
  if (RULE.test(line)) return () => [el("hr"), at + 1];
  if (QUOTE.test(line)) return quote;
  if (ITEM.test(line)) return list;
  if (line.includes("|") && TABLE_RULE.test(lines[at + 1] ?? "")) return table;
  return null;
}

function skipWhile(lines, at, belongs) {
  while (at < lines.length && belongs(lines[at], at)) at++;
  return at;
}

const indentOf = (line) => line.length - line.trimStart().length;
const outdent = (line, most) => line.slice(Math.min(indentOf(line), most));

function paragraph(lines, at) {
  const end = skipWhile(lines, at + 1, (line, index) => line.trim() && !readerFor(lines, index));
  // Indented lines are code that came without a fence.
  const runs = lines.slice(at, end).join("\n").split(/((?:\n(?: {4}|\t).*)+)/);
  return [el("p", { dir: "auto" }, runs.flatMap((run, index) => (index % 2 ? run : inline(run)))), end];
}

function heading(lines, at) {
  const [, marks, text] = lines[at].match(HEADING);
  // The page's own headings are the first two levels.
  return [el(`h${Math.min(marks.length + 2, 6)}`, { dir: "auto" }, inline(text)), at + 1];
}

/** A fence that is still open, as in mid-stream, runs to the end. */
function code(lines, at) {
  const [, indent, fence, language] = lines[at].match(FENCE);
  const closes = (line) => line.trim().startsWith(fence) && /^[`~]+$/.test(line.trim());
  const end = skipWhile(lines, at + 1, (line) => !closes(line));
  const text = lines.slice(at + 1, end).map((line) => outdent(line, indent.length)).join("\n");
  return [codeBlock(text, language.trim()), end + 1];
}

function indented(lines, at) {
  const end = skipWhile(lines, at, (line) => INDENTED.test(line) || !line.trim());
  return [codeBlock(lines.slice(at, end).join("\n").trimEnd(), ""), end];
}

function codeBlock(text, language) {
  const caption = el("div", {}, el("span", {}, language), copyButton(text));
  return el("div", { class: "code" }, caption, el("pre", { tabindex: 0 }, el("code", {}, text)));
}

function quote(lines, at, depth) {
  const end = skipWhile(lines, at, (line) => QUOTE.test(line));
  const inner = lines.slice(at, end).map((line) => line.replace(QUOTE, ""));
  return [el("blockquote", {}, blocks(inner, depth)), end];
}

function list(lines, at, depth) {
  const [, indent, start] = lines[at].match(ITEM);
  const node = start ? el("ol", { start }) : el("ul");
  const inItem = (line) => !line.trim() || indentOf(line) >= indent.length + 2;
  for (let item; (item = lines[at]?.match(ITEM)) && !item[2] === !start; ) {
    const end = skipWhile(lines, at + 1, inItem);
    const rest = lines.slice(at + 1, end).map((line) => outdent(line, item[0].length));
    const value = start && Number(item[2]) !== Number(start) + node.children.length ? item[2] : null;
    node.append(el("li", { value }, blocks([lines[at].slice(item[0].length), ...rest], depth)));
    at = end;
  }
  return [node, at];
}

function table(lines, at) {
  const cells = (line) => line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/);
  const sides = cells(lines[at + 1]).map((rule) => {
    if (!rule.trim().endsWith(":")) return null;
    return rule.trim().startsWith(":") ? "center" : "end";
  });
  const row = (tag, line) =>
    el("tr", {}, cells(line).map((cell, i) => el(tag, { class: sides[i] }, inline(cell.trim().replaceAll("\\|", "|")))));
  const end = skipWhile(lines, at + 2, (line) => line.includes("|"));
  const body = el("tbody", {}, lines.slice(at + 2, end).map((line) => row("td", line)));
  const head = el("thead", {}, row("th", lines[at]));
  return [el("div", { class: "table", tabindex: 0 }, el("table", {}, head, body)), end];
}
