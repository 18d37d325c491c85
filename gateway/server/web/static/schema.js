// JSON Schemas as lists of fields.

import { el } from "./dom.js";
import { inline } from "./inline.js";
import { markdown } from "./markdown.js";

const json = JSON.stringify;

/** A type in words, as strings and links. Null is left out: it always means "absent". */
export function typeOf(schema) {
  if (schema.$ref) {
    const name = schema.$ref.split("/").pop();
    return [el("a", { href: `#${name}` }, name)];
  }
  const options = (schema.anyOf ?? schema.oneOf)?.filter(({ type }) => type !== "null");
  if (options) return options.flatMap((each, index) => [index ? " or " : "", ...typeOf(each)]);
  if (schema.enum) return [schema.enum.map((value) => json(value)).join(" or ")];
  if ("const" in schema) return [json(schema.const)];
  if (schema.type !== "array") return [schema.type ?? "any"];
  const items = typeOf(schema.items ?? {});
  return items.length > 1 ? ["list of (", ...items, ")"] : ["list of ", ...items];
}

/** Rows are [name, small print, Markdown]. */
export function fieldList(rows) {
  const row = ([name, facts, text = ""]) =>
    el("div", {}, el("dt", {}, name), el("dd", {}, inline(text), el("small", {}, facts)));
  return el("dl", { class: "fields" }, rows.map(row));
}

export function schemaBody(schema) {
  const { description = "", properties = {}, required = [] } = schema;
  const rows = Object.entries(properties).map(([name, field]) => {
    const fallback = field.default != null && `, default ${json(field.default)}`;
    return [name, [...typeOf(field), required.includes(name) ? ", required" : fallback], field.description];
  });
  rows.sort(([a], [b]) => required.includes(b) - required.includes(a));
  const refused = Object.entries(schema["x-refused-fields"] ?? {}).map(([name, allowed]) => {
    const values = allowed.map((value) => json(value)).join(" or ");
    return [name, values ? `refused unless it is ${values}` : "refused"];
  });
  const heading = el("summary", {}, "Fields of other servers that get a 400");
  return [...markdown(description), fieldList(rows), refused.length && el("details", {}, heading, fieldList(refused))];
}
