// Lossless JSON parsing, pretty-printing and syntax highlighting.
//
// JSON.parse rounds a 64-bit seed and moves integer keys to the front, while the order of a
// schema's keys determines the order of the output. This parser keeps the source's lexemes instead.

import { createElement } from "./dom.js";

const LEXEME = /"(?:[^"\\\n]|\\.)*"?|[{}[\],:]|[^\s"{}[\],:]+/g;
const CLOSING_BRACKETS = { "{": "}", "[": "]" };

/**
 * Parse valid JSON. A scalar becomes its lexeme. An object or an array becomes
 * `{bracket, members}`, where a member is `[key lexeme or undefined, value]`.
 */
export function parseJsonTree(text) {
  const lexemes = text.match(LEXEME).reverse();
  function parseValue() {
    const lexeme = lexemes.pop();
    if (!Object.hasOwn(CLOSING_BRACKETS, lexeme)) return lexeme;
    const members = [];
    while (lexemes.at(-1) !== CLOSING_BRACKETS[lexeme]) {
      if (members.length) lexemes.pop(); // The comma.
      const key = lexeme === "{" ? lexemes.splice(-2).at(-1) : undefined;
      members.push([key, parseValue()]);
    }
    lexemes.pop();
    return { bracket: lexeme, members };
  }
  return parseValue();
}

export const getMember = (tree, name) => tree.members.find(([key]) => key === `"${name}"`)[1];

/** Pretty-print `tree`. A value stays on one line if it fits in `width` columns. */
export function formatJsonTree(tree, width, indent = "", keyWidth = 0) {
  const line = formatInline(tree);
  if (!tree.members?.length || indent.length + keyWidth + line.length < width) return line;
  const memberIndent = indent + "  ";
  const lines = tree.members.map(([key, value]) => {
    const prefix = formatKey(key);
    return memberIndent + prefix + formatJsonTree(value, width, memberIndent, prefix.length);
  });
  return `${tree.bracket}\n${lines.join(",\n")}\n${indent}${CLOSING_BRACKETS[tree.bracket]}`;
}

const formatKey = (key) => (key ? `${key}: ` : "");

function formatInline(tree) {
  if (!tree.members) return tree;
  const members = tree.members.map(([key, value]) => formatKey(key) + formatInline(value));
  return tree.bracket + members.join(", ") + CLOSING_BRACKETS[tree.bracket];
}

/** Return `text` as highlighted nodes. It need not be valid JSON, since it may be mid-edit. */
export function highlightJson(text) {
  const fragment = new DocumentFragment();
  const colon = /\s*:/y;
  let end = 0;
  for (const { 0: lexeme, index } of text.matchAll(LEXEME)) {
    if ("{}[],:".includes(lexeme)) continue;
    colon.lastIndex = index + lexeme.length;
    const className = lexeme[0] !== '"' ? "scalar" : colon.test(text) ? "key" : "string";
    fragment.append(text.slice(end, index), createElement("span", { className }, lexeme));
    end = index + lexeme.length;
  }
  fragment.append(text.slice(end));
  return fragment;
}
