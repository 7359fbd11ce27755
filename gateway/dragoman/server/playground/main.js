// The playground's entry point: the request form, and its requests to the gateway.

import { DIALECTS, getErrorMessage, readEvents } from "./dialects.js";
import {
  countColumns,
  createElement,
  fillRadioGroup,
  getById,
  getCheckedValue,
  renderMessage,
} from "./dom.js";
import { formatJsonTree, highlightJson, parseJsonTree } from "./json.js";
import { ResponseView } from "./response.js";
import { updateViews } from "./views.js";

const DEBOUNCE_MS = 400;

const examples = await (await fetch("playground/examples.json")).json();
const editsByExample = new Map();
let apiKey = ""; // Kept in memory only.
let dryRunController, runController, debounceTimer;

const getDialect = () => getCheckedValue(getById("dialect"));
const getExample = () => examples[getDialect()][getById("example").value];
const setMessage = (id, message = "") =>
  getById(id).replaceChildren(...(message && renderMessage(message)));

// Requests to the gateway

/** Resolve `path` relative to the page. The `model` query applies if the body names no model. */
function buildUrl(path) {
  const url = new URL(`.${path}`, location);
  if (getById("model").selectedIndex > 0) url.searchParams.set("model", getById("model").value);
  return url.href;
}

async function fetchGateway(path, options) {
  const headers = apiKey ? { authorization: `Bearer ${apiKey}` } : {};
  const response = await fetch(buildUrl(path), { headers, ...options }).catch((error) => {
    throw error.name === "AbortError"
      ? error
      : new Error(`No response from the gateway: ${error.message}`);
  });
  if (response.ok) return response;
  if (response.status === 401) {
    getById("api-key-form").hidden = false;
    throw new Error(
      apiKey ? "The gateway rejected this API key." : "This gateway requires an API key.",
    );
  }
  const message = await response.json().then(getErrorMessage, () => response.statusText);
  throw new Error(`${response.status}: ${message}`);
}

/** Send the body exactly as typed, even if it is invalid, so that the gateway validates it. */
const postBody = (path, { signal }) =>
  fetchGateway(path, { method: "POST", body: getById("body").value, signal });

async function loadModels() {
  const { data } = await (await fetchGateway("/v1/models")).json();
  getById("model").replaceChildren(...data.map(({ id }) => new Option(id, id)));
  getById("model-field").hidden = !data.length;
  getById("api-key-form").hidden = true;
}

async function requestDryRun() {
  clearTimeout(debounceTimer);
  dryRunController?.abort();
  const controller = (dryRunController = new AbortController());
  const route = getById("route").value;
  updateViews({ url: buildUrl(route), hasApiKey: Boolean(apiKey), body: getById("body").value });
  try {
    const text = await (await postBody(`/dragoman/explain${route}`, controller)).text();
    updateViews({ dryRun: parseJsonTree(text), dryRunNotes: JSON.parse(text).notes });
    setMessage("request-error");
  } catch (error) {
    if (controller.signal.aborted) return;
    updateViews({ dryRun: null, dryRunNotes: [] });
    setMessage("request-error", error.message);
  }
}

async function runRequest() {
  const responseView = resetResponse();
  const controller = (runController = new AbortController());
  const route = getById("route").value;
  const parseEvent = DIALECTS[getDialect()].routes[route];
  const startTime = performance.now();
  let rawResponse = "";
  setBusy(true);
  try {
    const response = await postBody(route, controller);
    const notes = response.headers.get("x-dragoman-notes");
    if (notes) updateViews({ responseNotes: notes.split("; ").map(decodeURIComponent) });
    for await (const event of readEvents(response, (text) => (rawResponse += text))) {
      if (event.error) throw new Error(getErrorMessage(event));
      for (const delta of parseEvent(event)) responseView.addDelta(delta);
    }
  } catch (error) {
    if (!controller.signal.aborted) setMessage("response-error", error.message);
  }
  if (runController !== controller) return; // A later run or another example has replaced it.
  const duration = `${((performance.now() - startTime) / 1000).toFixed(2)} s`;
  const statusItems = [...responseView.finishResponse(), duration];
  if (controller.signal.aborted) statusItems.unshift("stopped");
  setBusy(false);
  setMessage("status", statusItems.join(" · "));
  updateViews({ rawResponse });
}

/** Abort any running request, and return an empty ResponseView. */
function resetResponse() {
  runController?.abort();
  setBusy(false);
  setMessage("response-error");
  updateViews({ rawResponse: "", responseNotes: [] });
  return new ResponseView();
}

function setBusy(isBusy) {
  if (!isBusy) runController = null;
  getById("run").textContent = isBusy ? "Stop" : "Run";
  getById("output").ariaBusy = isBusy;
  setMessage("status", isBusy ? "running" : "");
}

// The request form

/** Load the example that the URL fragment names, as in `#tgi/regex`. */
function loadExample() {
  const [requestedDialect, exampleId] = location.hash.slice(1).split("/");
  const dialect = Object.hasOwn(DIALECTS, requestedDialect) ? requestedDialect : "openai";
  getById("dialect").querySelector(`[value="${dialect}"]`).checked = true;
  const options = Object.entries(examples[dialect]).map(
    ([id, { title }]) => new Option(title, id, false, id === exampleId),
  );
  getById("example").replaceChildren(...options);
  const paths = Object.keys(DIALECTS[dialect].routes);
  getById("route").replaceChildren(...paths.map((path) => createElement("option", {}, path)));

  const example = getExample();
  const edits = editsByExample.get(example);
  setMessage("description", example.description);
  getById("route").value = edits?.route ?? example.route;
  getById("body").value =
    edits?.body ??
    formatJsonTree(parseJsonTree(JSON.stringify(example.body)), countColumns(getById("body")));
  renderEditor();
  resetResponse();
  requestDryRun();
}

function handleEdit() {
  editsByExample.set(getExample(), { route: getById("route").value, body: getById("body").value });
  updateViews({ responseNotes: [] });
  renderEditor();
  clearTimeout(debounceTimer);
  debounceTimer = setTimeout(requestDryRun, DEBOUNCE_MS);
}

/** The textarea is transparent, and overlays a highlighted copy that determines its height. */
function renderEditor() {
  getById("highlighted-body").replaceChildren(highlightJson(`${getById("body").value}\n`));
  getById("reset").hidden = !editsByExample.has(getExample());
}

const addListener = (id, type, listener) => getById(id).addEventListener(type, listener);

function navigateTo(fragment) {
  history.replaceState(null, "", `#${fragment}`);
  loadExample();
}

addListener("dialect", "change", () => navigateTo(getDialect()));
addListener("example", "change", () => navigateTo(`${getDialect()}/${getById("example").value}`));
addListener("route", "change", handleEdit);
addListener("body", "input", handleEdit);
addListener("model", "change", requestDryRun);
addListener("run", "click", () => {
  if (runController) return runController.abort();
  getById("response").scrollIntoView({ block: "nearest" });
  runRequest();
});
addListener("reset", "click", () => {
  editsByExample.delete(getExample());
  loadExample();
  getById("body").focus();
});
addListener("api-key-form", "submit", (event) => {
  event.preventDefault();
  apiKey = getById("api-key").value.trim();
  setMessage("response-error");
  loadModels().then(
    () => getById("run").focus(),
    () => getById("api-key").select(),
  );
  requestDryRun();
});
addEventListener("hashchange", loadExample);
addEventListener("keydown", (event) => {
  if (event.key === "Escape") runController?.abort();
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    runRequest();
  }
});

fillRadioGroup(getById("dialect"), DIALECTS);
loadExample();
loadModels().catch(() => getById("api-key").focus());
