// Markdown within a line. Every span is bounded, so that unclosed marks cost linear time.

import { el } from "./dom.js";

const SPAN = new RegExp(
  [
    // The mark loses its meaning, and the backslash stays: it may be a path's or a pattern's.
    /(?<escaped>\\[\\*_`~[])/,
    /(?<!`)(?<ticks>`{1,3})(?!`)(?<code>.{1,1000}?)(?<!`)\k<ticks>(?!`)/,
    /!?\[(?<label>[^[\]]{0,300})\]\((?<target>(?:[^\s()]|\([^\s()]{0,100}\)){1,2000})\)/,
    /(?<address>https?:\/\/[^\s<>"`]{0,2000}[^\s<>"`.,;:!?'*)\]])/,
    // Beside an operand, a star multiplies.
    /(?<![\w*/.)\]])(?<stars>\*{1,3})(?![\s*])(?<starred>.{1,1000}?)(?<![\s*\\/])\k<stars>(?![\w*])/,
    /(?<!\w)(?<bars>_{1,3})(?![\s_])(?<barred>.{1,1000}?)(?<![\s_\\])\k<bars>(?!\w)/,
    /~~(?!\s)(?<struck>.{1,1000}?)~~/,
  ].map((pattern) => pattern.source).join("|"),
  "gs",
);
const MAX_DEPTH = 4;

export function inline(text, depth = 0) {
  if (depth > MAX_DEPTH) return [text];
  const nodes = [];
  let end = 0;
  for (const match of text.matchAll(SPAN)) {
    nodes.push(text.slice(end, match.index), span(match.groups, depth + 1) ?? match[0]);
    end = match.index + match[0].length;
  }
  return [...nodes, text.slice(end)];
}

/** Returns the node for one match of SPAN, or null if its text stays as it is. */
function span(groups, depth) {
  if (groups.escaped) return groups.escaped;
  if (groups.code) return el("code", {}, groups.code);
  // An image becomes a link: loading it would tell its host what the model chose to put in the URL.
  if (groups.target) return link(groups.target, inline(groups.label || groups.target, depth));
  if (groups.address) return link(groups.address, groups.address);
  if (groups.struck) return el("del", {}, inline(groups.struck, depth));
  // A name such as __init__.
  if (groups.bars?.length > 1 && /^\w+$/.test(groups.barred)) return null;
  const marks = (groups.stars ?? groups.bars).length;
  const inner = inline(groups.starred ?? groups.barred, depth);
  if (marks === 1) return el("em", {}, inner);
  if (marks === 2) return el("strong", {}, inner);
  return el("strong", {}, el("em", {}, inner));
}

function link(href, children) {
  if (!/^(https?:\/\/|mailto:)/i.test(href)) return null;
  return el("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, children);
}
