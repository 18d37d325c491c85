// The API reference, drawn from openapi.json.

import { Api } from "./api.js";
import { byId, el, problem } from "./dom.js";
import { inline } from "./inline.js";
import { markdown } from "./markdown.js";
import { fieldList, schemaBody, typeOf } from "./schema.js";
import { trialForm } from "./trial.js";

const api = new Api(byId("key"), load);

function entry(id, summary, body) {
  return el("details", { class: "entry", id }, el("summary", {}, summary), el("div", {}, body));
}

function operationEntry({ method, path, operation }, schemas) {
  const { summary, description, parameters = [], requestBody, responses } = operation;
  const title = [el("span", { class: `method ${method}` }, method), el("b", {}, path)];
  const named = parameters.map((each) => [each.name, [each.in, each.required && ", required"], each.description]);
  const bodies = Object.entries(requestBody?.content ?? {}).flatMap(([type, { schema }]) => [
    el("h3", {}, `Body: ${type}`),
    ...schemaBody(schemas[schema.$ref?.split("/").pop()] ?? schema),
  ]);
  const replies = Object.entries(responses).map(([status, { description, content = {} }]) => {
    const types = Object.entries(content).map(([type, { schema }]) => (schema?.$ref ? typeOf(schema) : [type]));
    return [status, types.flatMap((type, index) => (index ? [" or ", ...type] : type)), description];
  });
  return entry(operation.operationId, [...title, el("span", {}, inline(summary))], [
    ...markdown(description ?? ""),
    ...(named.length ? [el("h3", {}, "Parameters"), fieldList(named)] : []),
    ...bodies,
    el("h3", {}, "Replies"),
    fieldList(replies),
    el("h3", {}, "Try it"),
    trialForm(api, method, path, operation),
  ]);
}

function reference({ info, tags, paths, components: { schemas } }) {
  const operations = Object.entries(paths).flatMap(([path, methods]) =>
    Object.entries(methods).map(([method, operation]) => ({ method, path, operation })),
  );
  const files = ["openapi.json", "openapi.yaml"].map((href) => el("a", { href }, href));
  return [
    ...markdown(info.description),
    el("p", {}, `Version ${info.version}. For tools: `, files[0], " or ", files[1], "."),
    ...tags.flatMap(({ name }) => [
      el("h2", {}, name),
      ...operations
        .filter(({ operation }) => operation.tags.includes(name))
        .map((each) => operationEntry(each, schemas)),
    ]),
    el("h2", {}, "Schemas"),
    ...Object.entries(schemas).map(([name, schema]) => entry(name, el("b", {}, name), schemaBody(schema))),
  ];
}

function openLinkedEntry() {
  const linked = byId(location.hash.slice(1));
  linked?.setAttribute("open", "");
  linked?.scrollIntoView();
}

async function load() {
  try {
    const spec = await (await api.request("openapi.json")).json();
    byId("reference").replaceChildren(...reference(spec));
    openLinkedEntry();
  } catch (error) {
    byId("reference").replaceChildren(problem("The reference cannot be loaded", error.message));
  }
}

addEventListener("hashchange", openLinkedEntry);
load();
