// The response panel: tokens shaded by probability, and an inspector for the selected token.

import { TRUNCATION_REASONS } from "./dialects.js";
import { createElement, getById } from "./dom.js";

const entryByNode = new WeakMap(); // From a token's element to its logprob entry.
let selectedNode = null;

/** Renders the deltas of one response. Constructing one clears the panel. */
export class ResponseView {
  #choices = [];

  constructor() {
    getById("output").replaceChildren();
    selectToken(null);
  }

  addDelta(delta) {
    const index = delta.index ?? 0;
    while (this.#choices.length <= index) {
      this.#choices.push(new ChoiceView());
      getById("output").append(this.#choices.at(-1).node);
    }
    this.#choices[index].addDelta(delta);
    if (!selectedNode) selectToken(this.#tokenNodes[0]);
  }

  /** Select the least probable sampled token, and return the items of the status line. */
  finishResponse() {
    for (const choice of this.#choices) choice.finishChoice();
    const nodes = this.#tokenNodes;
    const sampledNodes = nodes.filter((node) => !entryByNode.get(node).forced);
    sampledNodes.sort(
      (a, b) => getProbability(entryByNode.get(a)) - getProbability(entryByNode.get(b)),
    );
    selectToken(sampledNodes[0] ?? nodes[0]);

    const forcedCount = nodes.length - sampledNodes.length;
    const reasons = new Set(this.#choices.map((choice) => choice.finishReason).filter(Boolean));
    return [
      ...[...reasons].map((reason) =>
        TRUNCATION_REASONS.includes(reason) ? `truncated: ${reason}` : `finish: ${reason}`,
      ),
      nodes.length && `${nodes.length} ${nodes.length === 1 ? "token" : "tokens"}`,
      forcedCount && `${forcedCount} forced`,
    ].filter(Boolean);
  }

  get #tokenNodes() {
    return this.#choices.flatMap((choice) => [...choice.tokenList.children]);
  }
}

/** One choice: its tokens, and its parts (reasoning, text and tool calls). */
class ChoiceView {
  tokenList = createElement("div", { className: "tokens", role: "listbox", ariaLabel: "Tokens" });
  #partList = createElement("dl", { className: "parts" });
  node = createElement("div", { className: "choice" }, this.tokenList, this.#partList);
  #decoder = new TextDecoder(); // A character's bytes may span several tokens.
  #text = "";
  #reasoning = "";
  #toolCalls = [];

  addDelta({ text, reasoning, toolCalls, tokens, finishReason }) {
    this.#text += text ?? "";
    this.#reasoning += reasoning ?? "";
    for (const chunk of toolCalls ?? []) {
      const index = chunk.index ?? this.#toolCalls.length;
      this.#toolCalls[index] ??= { name: chunk.name, arguments: "" };
      this.#toolCalls[index].arguments += chunk.arguments ?? "";
    }
    for (const entry of tokens ?? []) this.tokenList.append(this.#createTokenNode(entry));
    this.finishReason ??= finishReason;
    this.#showParts(this.tokenList.hasChildNodes() ? [] : this.#getParts());
  }

  /** Show the parts if they differ from the tokens, which include markers and stop strings. */
  finishChoice() {
    const parts = this.#getParts();
    const isRedundant =
      parts.length === 1 && this.#text && this.#text === this.tokenList.textContent;
    this.#showParts(isRedundant ? [] : parts);
  }

  #createTokenNode(entry) {
    const { bytes, token, forced } = entry;
    const text = bytes ? this.#decoder.decode(Uint8Array.from(bytes), { stream: true }) : token;
    const node = createElement("span", { className: "token", role: "option", tabIndex: -1 }, text);
    node.classList.toggle("forced", Boolean(forced));
    node.classList.toggle("newline", text.startsWith("\n"));
    node.style.setProperty("--improbability", 1 - getProbability(entry));
    entryByNode.set(node, entry);
    return node;
  }

  #getParts() {
    return [
      ["Reasoning", this.#reasoning],
      ["Text", this.#text],
      // Unlike map, flatMap skips the holes that non-consecutive call indices leave.
      ...this.#toolCalls.flatMap((call) => [["Call", `${call.name}(${call.arguments})`]]),
    ].filter(([, text]) => text);
  }

  #showParts(parts) {
    const rows = parts.flatMap(([title, text]) => [
      createElement("dt", {}, title),
      createElement("dd", {}, text),
    ]);
    this.#partList.replaceChildren(...rows);
  }
}

const getProbability = (entry) => Math.exp(entry.logprob ?? 0);
const renderTokenText = (entry) =>
  createElement("code", {}, entry.token.replaceAll("\n", "↵").replaceAll(" ", "·"));

function formatProbability(entry) {
  const percentage = 100 * getProbability(entry);
  return percentage < 0.01 ? "<0.01%" : `${percentage.toFixed(percentage < 1 ? 2 : 1)}%`;
}

/** Show `node`'s token and its top candidates in the inspector, or hide it if there is no node. */
function selectToken(node) {
  if (selectedNode) Object.assign(selectedNode, { ariaSelected: null, tabIndex: -1 });
  selectedNode = node;
  getById("inspector").hidden = !node;
  if (!node) return;
  Object.assign(node, { ariaSelected: "true", tabIndex: 0 });

  const entry = entryByNode.get(node);
  const probability = createElement("strong", {}, formatProbability(entry));
  const description = entry.forced
    ? " was forced by the constraint. Without the constraint, its probability was "
    : " was sampled. Before any constraint or sampler, its probability was ";
  getById("token-summary").replaceChildren(renderTokenText(entry), description, probability, ".");

  const alternatives = (entry.top_logprobs ?? []).filter(({ token }) => token !== entry.token);
  const rows = [entry, ...alternatives]
    .sort((a, b) => getProbability(b) - getProbability(a))
    .map((candidate) => {
      const bar = createElement("span", { className: "probability-bar" });
      bar.style.setProperty("--probability", getProbability(candidate));
      const className = candidate === entry ? "generated" : "";
      const label = createElement("span", {}, formatProbability(candidate));
      return createElement("li", { className }, renderTokenText(candidate), bar, label);
    });
  getById("candidates").replaceChildren(...rows);
}

for (const type of ["pointermove", "focusin"]) {
  getById("output").addEventListener(type, ({ target }) => {
    if (entryByNode.has(target) && target !== selectedNode) selectToken(target);
  });
}

getById("output").addEventListener("keydown", (event) => {
  if (!entryByNode.has(event.target)) return;
  const nodes = [...getById("output").querySelectorAll(".token")];
  const index = nodes.indexOf(selectedNode);
  const targets = { ArrowLeft: index - 1, ArrowRight: index + 1, Home: 0, End: nodes.length - 1 };
  const targetIndex = targets[event.key];
  if (targetIndex === undefined) return;
  event.preventDefault();
  nodes[targetIndex]?.focus();
});
