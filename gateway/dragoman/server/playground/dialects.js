// Response parsers. Each converts a stream event or a non-streaming body to a list of deltas:
// {index, text, reasoning, toolCalls: [{index, name, arguments}], tokens, finishReason}.
// A token is {token, bytes, logprob, forced, top_logprobs}, as in OpenAI's Chat Completions API.

const parseChatEvent = ({ choices }) =>
  choices.map(({ index, delta, message = delta, logprobs, finish_reason }) => ({
    index,
    text: message.content,
    reasoning: message.reasoning,
    toolCalls: message.tool_calls?.map((call) => ({ index: call.index, ...call.function })),
    tokens: logprobs?.content,
    finishReason: finish_reason,
  }));

const parseCompletionEvent = ({ choices }) =>
  choices.map(({ index, text, reasoning, logprobs, finish_reason }) => ({
    index,
    text,
    reasoning,
    tokens: logprobs?.tokens.map((token, position) => ({
      token,
      bytes: token
        .match(/^bytes:\\x(.+)/)?.[1]
        .split("\\x")
        .map((hex) => parseInt(hex, 16)),
      logprob: logprobs.token_logprobs[position],
      forced: logprobs.forced?.[position],
      top_logprobs: Object.entries(logprobs.top_logprobs[position] ?? {}).map(
        ([token, logprob]) => ({ token, logprob }),
      ),
    })),
    finishReason: finish_reason,
  }));

function parseResponsesEvent(event) {
  const { type, output, status, response, item, output_index, delta, logprobs } = event;
  switch (type) {
    case undefined: // A non-streaming body.
      return [...output.flatMap(parseOutputItem), { finishReason: status }];
    case "response.output_item.added":
      return item.name ? [{ toolCalls: [{ index: output_index, name: item.name }] }] : [];
    case "response.function_call_arguments.delta":
      return [{ toolCalls: [{ index: output_index, arguments: delta }], tokens: logprobs }];
    case "response.reasoning_text.delta":
      return [{ reasoning: delta, tokens: logprobs }];
    case "response.output_text.delta":
      return [{ text: delta, tokens: logprobs }];
    case "response.completed":
    case "response.incomplete":
      return [{ finishReason: response.status }];
    default:
      return [];
  }
}

const parseOutputItem = (item) =>
  item.content?.map(({ text, logprobs }) =>
    item.type === "reasoning" ? { reasoning: text } : { text, tokens: logprobs },
  ) ?? { toolCalls: [item] };

function parseTgiEvent({ token, top_tokens, generated_text, details }) {
  const toEntry = (token, topTokens) => ({
    ...token,
    token: token.text,
    top_logprobs: topTokens?.map((candidate) => toEntry(candidate)),
  });
  const tokens = token
    ? [toEntry(token, top_tokens)]
    : details?.tokens.map((token, index) => toEntry(token, details.top_tokens?.[index]));
  return [
    {
      text: generated_text,
      tokens: tokens?.filter((entry) => !entry.special),
      finishReason: details?.finish_reason,
    },
  ];
}

const parseLlamaCppEvent = (event) =>
  [event].flat().map((choice) => ({
    index: choice.index,
    text: choice.content,
    reasoning: choice.reasoning_content,
    tokens: choice.completion_probabilities,
    finishReason: choice.stop_type,
  }));

const parseOllamaEvent = ({ message, response, thinking, logprobs, done_reason }) => [
  {
    text: message?.content ?? response,
    reasoning: message?.thinking ?? thinking,
    toolCalls: message?.tool_calls?.map(({ function: call }) => ({
      name: call.name,
      arguments: JSON.stringify(call.arguments),
    })),
    tokens: logprobs,
    finishReason: done_reason,
  },
];

export const DIALECTS = {
  openai: {
    title: "OpenAI",
    routes: {
      "/v1/chat/completions": parseChatEvent,
      "/v1/completions": parseCompletionEvent,
      "/v1/responses": parseResponsesEvent,
    },
  },
  tgi: { title: "TGI", routes: { "/generate_stream": parseTgiEvent, "/generate": parseTgiEvent } },
  llama: { title: "llama.cpp", routes: { "/completion": parseLlamaCppEvent } },
  ollama: {
    title: "Ollama",
    routes: { "/api/chat": parseOllamaEvent, "/api/generate": parseOllamaEvent },
  },
};

export const TRUNCATION_REASONS = ["length", "limit", "incomplete"];

export const getErrorMessage = (event) => event.error?.message ?? event.error;

/** Yield the events of an SSE, NDJSON or JSON body, and pass its raw text to `onText`. */
export async function* readEvents(response, onText) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let incompleteLine = "";
  for (let done = false; !done;) {
    const chunk = await reader.read();
    done = chunk.done;
    if (!done) onText(chunk.value);
    const lines = (incompleteLine + (chunk.value ?? "\n")).split("\n");
    incompleteLine = lines.pop();
    for (const line of lines) {
      const data = line.replace(/^data: /, "");
      if (/^\[?\{/.test(data)) yield JSON.parse(data);
    }
  }
}
