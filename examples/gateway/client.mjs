// The official TypeScript client signs in, lists its tools, and tries each call in calls.json.
//
//   node client.mjs ann|bob [ENDPOINT]

import { Client, StreamableHTTPClientTransport, UnauthorizedError } from "@modelcontextprotocol/client";
import calls from "./calls.json" with { type: "json" };

const [user, endpoint = "http://127.0.0.1:8000/mcp"] = process.argv.slice(2);
if (!["ann", "bob"].includes(user)) {
  console.error("Give the user: ann or bob.");
  process.exit(2);
}

const REDIRECT_URL = "http://127.0.0.1/callback"; // never opened: signIn stops before it

// In place of a browser: open the provider's page, follow the user's link, and give what it sends back.
async function signIn(url) {
  const cookies = [];
  while (!url.href.startsWith(REDIRECT_URL)) {
    if (url.pathname.startsWith("/interaction/")) url.searchParams.set("user", user);
    const response = await fetch(url, { redirect: "manual", headers: { cookie: cookies.join("; ") } });
    if (!response.headers.has("location")) throw new Error(`Can't sign in: ${await response.text()}`);
    cookies.push(...response.headers.getSetCookie().map((cookie) => cookie.split(";")[0]));
    url = new URL(response.headers.get("location"), url);
  }
  return url.searchParams;
}

const kept = {};
const authProvider = {
  redirectUrl: REDIRECT_URL,
  clientMetadata: {
    client_name: "TypeScript example",
    redirect_uris: [REDIRECT_URL],
    token_endpoint_auth_method: "none",
  },
  clientInformation: () => kept.client,
  saveClientInformation: (client) => (kept.client = client),
  discoveryState: () => kept.discovery,
  saveDiscoveryState: (discovery) => (kept.discovery = discovery),
  codeVerifier: () => kept.verifier,
  saveCodeVerifier: (verifier) => (kept.verifier = verifier),
  tokens: () => kept.tokens,
  saveTokens: (tokens) => (kept.tokens = tokens),
  redirectToAuthorization: (url) => (kept.signInUrl = url),
};
const newTransport = () => new StreamableHTTPClientTransport(new URL(endpoint), { authProvider });

const client = new Client({ name: "TypeScript example", version: "1" });
const withoutToken = newTransport();
try {
  await client.connect(withoutToken);
} catch (error) {
  if (!(error instanceof UnauthorizedError)) throw error;
  await withoutToken.finishAuth(await signIn(kept.signInUrl));
  await client.connect(newTransport());
}

const { tools } = await client.listTools();
console.log(`${user} sees`, ...tools.map((tool) => tool.name).sort());
for (const [name, args] of calls) {
  const result = await client.callTool({ name, arguments: args });
  const { text } = result.content[0];
  const outcome = result.isError ? `refused ${JSON.parse(text).code}` : `ok ${JSON.stringify(text)}`;
  console.log(name, args.path ?? args.repo_path, outcome);
}
await client.close();
