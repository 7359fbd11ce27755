// DOM helpers. Strings always become text nodes, and are never parsed as markup.

export const getById = (id) => document.getElementById(id);

export function createElement(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

/** Return the nodes for a message, with each `backticked` field name as a code element. */
export const renderMessage = (text) =>
  text
    .split(/`([^`]+)`/)
    .map((part, index) => (index % 2 ? createElement("code", {}, part) : part));

/** Fill `group` with native radio buttons, which provide arrow-key navigation. */
export function fillRadioGroup(group, options) {
  const buttons = Object.entries(options).map(([value, { title }], index) => {
    const input = createElement("input", { type: "radio", name: group.id, value, checked: !index });
    return createElement("label", {}, input, createElement("span", {}, title));
  });
  group.replaceChildren(...buttons);
}

export const getCheckedValue = (group) => group.querySelector(":checked").value;

/** Estimate the number of characters per line of an element with a monospaced font. */
export function countColumns(element) {
  const { fontSize, paddingLeft } = getComputedStyle(element);
  return (element.clientWidth - 2 * parseFloat(paddingLeft)) / (0.62 * parseFloat(fontSize));
}
