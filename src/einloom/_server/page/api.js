// The server's API. Addresses are relative, so that the page works behind a proxy's path prefix.

const BROKEN_OFF = "The connection broke before the answer was finished.";

/** A failure with a message fit to show. Its `kind` is "key", "too-long", "no-model" or "other". */
export class ApiError extends Error {
  constructor(message, kind = "other") {
    super(message);
    this.kind = kind;
  }
}

/** The ids of the models that can chat. */
export async function listChatModels(key) {
  const response = await request("v1/models", key, { cache: "no-store" });
  const listing = await response.json().catch(() => null);
  if (!Array.isArray(listing?.data)) throw new ApiError("The server's list of models could not be read.");
  const chatModels = listing.data.filter((model) => model.task === "generate" && model.has_chat_template);
  return chatModels.map((model) => model.id);
}

/** Yields the answer in pieces: {content, reasoning, finishReason, tokens}. Only the last knows `tokens`. */
export async function* streamAnswer(body, key, signal) {
  const response = await request("v1/chat/completions", key, {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({ ...body, stream: true, stream_options: { include_usage: true } }),
    signal,
  });
  for await (const data of readEvents(response.body)) {
    if (data === "[DONE]") return;
    yield parsePiece(data);
  }
  throw new ApiError(BROKEN_OFF);
}

async function request(address, key, options) {
  if (/[^ -~]/.test(key)) throw new ApiError("The key has a character that cannot be sent. Enter it again.", "key");
  const headers = { ...options.headers };
  if (key !== "") headers.Authorization = `Bearer ${key}`;

  // Under the page's own no-referrer, a browser may give a POST the origin "null", which the server refuses.
  const response = await fetch(address, { ...options, headers, referrerPolicy: "same-origin" }).catch(() => {
    throw new ApiError("The server cannot be reached.");
  });
  if (response.ok) return response;
  if (response.status === 401) {
    throw new ApiError(key === "" ? "This server needs a key." : "The server did not accept the key.", "key");
  }
  const body = await response.json().catch(() => null); // a proxy's own errors are not JSON
  const error = describeError(body?.error, `The server answered with status ${response.status}.`);
  if (response.status === 404) error.kind = "no-model";
  throw error;
}

function describeError(error, fallback) {
  const message = typeof error?.message === "string" && error.message !== "" ? error.message : fallback;
  return new ApiError(message, error?.code === "context_length_exceeded" ? "too-long" : "other");
}

function parsePiece(data) {
  let chunk;
  try {
    chunk = JSON.parse(data);
  } catch {
    throw new ApiError("The server sent something that could not be read.");
  }
  if (chunk.error) throw describeError(chunk.error, "The server could not finish the answer.");
  const choice = chunk.choices?.[0];
  return {
    content: choice?.delta?.content ?? "",
    reasoning: choice?.delta?.reasoning_content ?? "",
    finishReason: choice?.finish_reason ?? null,
    tokens: chunk.usage?.completion_tokens ?? null,
  };
}

/** Yields the data of each server-sent event, and passes over comments and other fields. */
async function* readEvents(stream) {
  let dataLines = [];
  for await (const line of readLines(stream)) {
    if (line.startsWith("data:")) {
      dataLines.push(line.slice("data:".length).trim());
    } else if (line === "" && dataLines.length > 0) {
      yield dataLines.join("\n");
      dataLines = [];
    }
  }
}

async function* readLines(stream) {
  const reader = stream.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => {
      throw new ApiError(BROKEN_OFF);
    });
    if (done) return;
    const lines = (unfinished + value).split(/\r?\n/);
    unfinished = lines.pop();
    yield* lines;
  }
}
