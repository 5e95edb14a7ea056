// Requests to label.py's server. An error has the response's `status`, or none if the server did not answer.

const NO_ANSWER = "The server does not answer. Start label.py again, and open the address that it prints";

async function request(route, content) {
  const options = content && { method: "POST", body: JSON.stringify(content) };
  const response = await fetch(route, options).catch(() => Promise.reject(new Error(NO_ANSWER)));
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({ error: NO_ANSWER })); // a proxy's own error page
  throw Object.assign(new Error(error), { status: response.status });
}

// A GET, or with `content` a POST.
export async function fetchJson(route, content) {
  return (await request(route, content)).json();
}

export async function fetchSpans(route) {
  const response = await request(route);
  return { ...JSON.parse(response.headers.get("Metadata")), spans: new Uint32Array(await response.arrayBuffer()) };
}
