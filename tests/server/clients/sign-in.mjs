// Signs in from only the server's URL. It prints the provider's address, and reads back the code.
import { once } from "node:events";
import { UnauthorizedError } from "@modelcontextprotocol/sdk/client/auth.js";
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StreamableHTTPClientTransport } from "@modelcontextprotocol/sdk/client/streamableHttp.js";

const [url, redirectUrl, othersId] = process.argv.slice(1);
const kept = {};
const authProvider = {
  redirectUrl,
  clientMetadata: { client_name: "test", redirect_uris: [redirectUrl], token_endpoint_auth_method: "none" },
  clientInformation: () => kept.client,
  saveClientInformation: (client) => void (kept.client = client),
  tokens: () => kept.tokens,
  saveTokens: (tokens) => void (kept.tokens = tokens),
  codeVerifier: () => kept.verifier,
  saveCodeVerifier: (verifier) => void (kept.verifier = verifier),
  redirectToAuthorization: (address) => console.log(address.href),
};
const newTransport = () => new StreamableHTTPClientTransport(new URL(url), { authProvider });

const first = newTransport();
await new Client({ name: "test", version: "1" }).connect(first).catch((error) => {
  if (!(error instanceof UnauthorizedError)) throw error;
});
await first.finishAuth(String(await once(process.stdin, "data")).trim());

const client = new Client({ name: "test", version: "1" });
await client.connect(newTransport());
const call = (name, args) => client.callTool({ name, arguments: args });
await call("notebook_create", { title: "from TypeScript", language: "python" });
const listed = await call("notebook_list", {});
const others = await call("file_list", { sessionId: othersId });
console.log(JSON.stringify({ listed: listed.content[0].text, others }));
await client.close();
