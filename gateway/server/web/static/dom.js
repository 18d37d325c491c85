// Strings given as children become text nodes, so nothing here can turn text into markup.

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else if (value != null) node.setAttribute(name, value);
  }
  for (const child of children.flat()) if (child) node.append(child);
  return node;
}

/** Makes an element. An attribute whose value is a function becomes a listener. */
export function el(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

export function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

export const byId = (id) => document.getElementById(id);

/** Leaves equal text alone, or a screen reader would announce it again. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** Keeps the children that have not changed, and with them the reader's selection. */
export function patch(parent, children) {
  const old = [...parent.childNodes];
  children.forEach((child, index) => {
    if (!old[index]) parent.append(child);
    else if (!old[index].isEqualNode(child)) old[index].replaceWith(child);
  });
  for (const extra of old.slice(children.length)) extra.remove();
}

/** Returns an alert, with any buttons that remedy the problem. */
export function problem(title, detail, buttons = []) {
  const remedies = buttons.length ? el("span", { class: "remedies" }, buttons) : null;
  return el("p", { class: "problem", role: "alert" }, el("strong", {}, title), detail, remedies);
}

/** Returns a button that copies a text, or null without a clipboard, as on plain HTTP. */
export function copyButton(text) {
  if (!navigator.clipboard) return null;
  const button = el("button", { type: "button", class: "quiet", click: () => copy(text, button) }, "Copy");
  return button;
}

/** Copies a text, and has the button say for a moment how that went. */
export async function copy(text, button) {
  const copied = navigator.clipboard.writeText(text);
  button.textContent = await copied.then(() => "Copied", () => "Not allowed");
  setTimeout(() => setText(button, "Copy"), 1500);
}
