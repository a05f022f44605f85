// Reading /v1. The page sends nothing but GET.

import { queryString } from "./address.js";

const TOKEN = "moorage.token";

export class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }

  get needsToken() {
    return this.status === 401 || this.status === 403;
  }
}

export const hasToken = () => sessionStorage.getItem(TOKEN) !== null;
export const forgetToken = () => sessionStorage.removeItem(TOKEN);
export const keepToken = (token) => sessionStorage.setItem(TOKEN, token.trim());

let requests = new AbortController();

/** Give up on what the last view asked for. The signal tells when the next one is left. */
export function startOver() {
  requests.abort();
  requests = new AbortController();
  return requests.signal;
}

export async function get(path, values = {}) {
  const token = sessionStorage.getItem(TOKEN);
  if (token && /[^ -~]/.test(token)) throw new ApiError("a token is plain ASCII", 401);
  // Without a token it is worth asking anyway: a proxy may add one.
  const options = { headers: token ? { "X-Auth-Token": token } : {}, signal: requests.signal };
  const response = await fetch(`/v1/${path}${queryString(values)}`, options).catch(() => {
    throw new ApiError("The reconciler cannot be reached. Refresh to try again.");
  });
  const body = await response.json().catch(() => null);
  if (response.ok && body) return body;
  const message = body?.message ?? `The answer was not Moorage's (status ${response.status}).`;
  throw new ApiError(message, response.status);
}
