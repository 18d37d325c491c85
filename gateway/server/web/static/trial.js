// A form that calls one operation and shows the reply as it comes.

import { textOf } from "./api.js";
import { el } from "./dom.js";

export function trialForm(api, method, path, { parameters = [], requestBody }) {
  const inPath = parameters.filter((each) => each.in === "path");
  const inputs = inPath.map(({ name }) => el("input", { name, required: "" }));
  const example = JSON.stringify(requestBody?.content["application/json"].example ?? {}, null, 2);
  const rows = example.split("\n").length + 1;
  const body = requestBody && el("textarea", { rows, "aria-label": "Body", spellcheck: false }, example);
  const output = el("pre", { class: "output", tabindex: 0 });
  let running = null;

  async function submit(event) {
    event.preventDefault();
    running?.abort();
    const { signal } = (running = new AbortController());
    const filled = inputs.reduce(
      (text, { name, value }) => text.replace(`{${name}}`, encodeURIComponent(value)),
      path,
    );
    output.textContent = "Waiting";
    try {
      const response = await api.fetch(filled.slice(1), { method, body: body?.value, signal });
      output.textContent = `HTTP ${response.status}\n`;
      if (response.headers.get("content-type") === "application/json") {
        output.append(JSON.stringify(await response.json(), null, 2));
      } else {
        for await (const text of textOf(response)) output.append(text);
      }
    } catch (error) {
      if (!signal.aborted) output.textContent = error.message;
    }
  }

  const labels = inputs.map((input) => el("label", {}, input.name, input));
  return el("form", { submit }, labels, body, el("button", { class: "primary" }, "Send"), output);
}
