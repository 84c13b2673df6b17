// One HTTP request to the gateway. Whatever goes wrong becomes an ApiError that a person can read.

export const ROOT = new URL("..", import.meta.url);

export class ApiError extends Error {
  /** `status` is 0 without a reply. `isOwn` says that Headrace wrote the reply, and not a proxy. */
  constructor(message, {status = 0, code = null, isOwn = false} = {}) {
    super(message);
    Object.assign(this, {status, code, isOwn});
  }
}

export const sleep = ms => new Promise(resolve => setTimeout(resolve, ms));

/** Resolves to the reply's JSON, or with `asText` to its plain text. */
export async function request(method, path, {key, body, asText = false, timeoutS = 10}) {
  const headers = body ? {"content-type": "application/json"} : {};
  // Not `Authorization`, which a proxy may need for a sign-in of its own.
  if (key) headers["x-api-key"] = key.replace(/[^!-~]/g, " ? "); // no key has such characters, and fetch refuses some
  const signal = AbortSignal.timeout(1000 * timeoutS);
  let reply, text;
  try {
    reply = await fetch(new URL(path, ROOT), {method, headers, signal, body: JSON.stringify(body), cache: "no-store"});
    text = await reply.text();
  } catch {
    throw new ApiError(signal.aborted ? `The server did not answer within ${timeoutS} s.` : "The server cannot be reached.");
  }
  if (reply.ok && asText && reply.headers.get("content-type")?.startsWith("text/plain")) return text;
  const content = parseJson(text);
  if (reply.ok && !asText && content) return content;
  const {status} = reply;
  if (typeof content?.error?.message === "string") {
    throw new ApiError(content.error.message, {status, code: content.error.code, isOwn: true});
  }
  const cause = status >= 502 ? "A proxy cannot reach the server" : "The reply did not come from Headrace";
  throw new ApiError(`${cause} (HTTP ${status}).`, {status});
}

/** Undefined if the text is not JSON. */
export function parseJson(text) {
  try {
    return JSON.parse(text);
  } catch {
    return undefined;
  }
}
