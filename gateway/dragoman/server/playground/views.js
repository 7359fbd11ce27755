// The tabs that show how the gateway translates a request, and the raw response.
// Each view renders the state as a caption, and a JSON tree or plain text.

import {
  countColumns,
  createElement,
  fillRadioGroup,
  getById,
  getCheckedValue,
  renderMessage,
} from "./dom.js";
import { formatJsonTree, getMember, highlightJson } from "./json.js";

const VIEWS = {
  canonical: {
    title: "Canonical",
    render: ({ dryRun }) => [
      "The request in the form that all dialects share, without its grammar and empty fields.",
      dryRun && omitEmptyFields(getMember(dryRun, "generation")),
    ],
  },
  grammar: {
    title: "GrammarSpec",
    render({ dryRun }) {
      const spec = dryRun && getMember(dryRun, "grammar");
      if (spec !== "null")
        return ["The constraint, compiled to the form that all kinds share.", spec];
      return getMember(getMember(dryRun, "generation"), "tools").members.length
        ? ["The grammar for tool calls depends on the model's format, so it is built later."]
        : ["This request has no constraint, so the model may generate any text."];
    },
  },
  backend: {
    title: "Backend",
    render({ dryRun }) {
      if (!dryRun) return ["The request that the backend would receive."];
      const request = getMember(dryRun, "request");
      const name = JSON.parse(getMember(dryRun, "backend"));
      const path = JSON.parse(getMember(request, "path"));
      return [`What \`${name}\` would receive at \`POST ${path}\`.`, getMember(request, "body")];
    },
  },
  raw: {
    title: "Raw",
    render: ({ rawResponse }) => [
      rawResponse ? "The response body as received." : "No request has been run yet.",
      rawResponse,
    ],
  },
  curl: {
    title: "curl",
    render({ url, hasApiKey, body }) {
      const quoteForShell = (text) => `'${text.replaceAll("'", "'\\''")}'`;
      const header = hasApiKey ? ' \\\n  -H "Authorization: Bearer $DRAGOMAN_API_KEY"' : "";
      return [
        "The same request as a shell command.",
        `curl -N ${quoteForShell(url)}${header} \\\n  -d ${quoteForShell(body)}`,
      ];
    },
  },
};

/** Client-supplied values, such as a tool's schema, are kept intact: `{}` is significant there. */
function omitEmptyFields(tree) {
  if (!tree.members) return tree;
  const recursiveKeys = [undefined, '"prompt"', '"messages"', '"sampling"'];
  const members = tree.members
    .filter(
      ([key, value]) => key !== '"grammar"' && value !== "null" && value.members?.length !== 0,
    )
    .map(([key, value]) => [key, recursiveKeys.includes(key) ? omitEmptyFields(value) : value]);
  return { ...tree, members };
}

/** The response may have notes that the dry run lacks, because a backend can add its own. */
const state = { dryRunNotes: [], responseNotes: [] };

/** Merge `changes` into the state, and render the selected view. */
export function updateViews(changes = {}) {
  Object.assign(state, changes);
  const [caption, content] = VIEWS[getCheckedValue(getById("view"))].render(state);
  const notes = [...new Set([...state.dryRunNotes, ...state.responseNotes])];
  const noteItems = notes.map((note) => createElement("li", {}, ...renderMessage(note)));
  const container = getById("view-content");
  const isJson = Boolean(content?.members);
  getById("notes").replaceChildren(...noteItems);
  getById("caption").replaceChildren(...renderMessage(caption));
  container.classList.toggle("json", isJson);
  container.replaceChildren(
    isJson ? highlightJson(formatJsonTree(content, countColumns(container))) : (content ?? ""),
  );
  Object.assign(getById("copy"), { textContent: "Copy", hidden: !content || !navigator.clipboard });
}

fillRadioGroup(getById("view"), VIEWS);
getById("view").addEventListener("change", () => {
  updateViews();
  getById("view-content").scrollTop = 0;
});
getById("copy").addEventListener("click", async () => {
  await navigator.clipboard.writeText(getById("view-content").textContent);
  getById("copy").textContent = "Copied";
});
