// npm's oidc-provider on loopback. Its sign-in page asks only for an account's key in `accounts`.
import http from "node:http";
import { text } from "node:stream/consumers";
import Provider from "oidc-provider";

const { port, keys, clients, accounts } = JSON.parse(process.argv[1]);
const claimsOf = (sub) => Object.values(accounts).find((each) => each.sub === sub);
const DAY = 86400;

const provider = new Provider(`http://127.0.0.1:${port}`, {
  clients,
  jwks: { keys },
  claims: { email: ["email", "email_verified"], profile: ["name", "groups"] },
  findAccount: (_, sub) => ({ accountId: sub, claims: () => claimsOf(sub) }),
  extraTokenClaims: (_, token) => claimsOf(token.accountId),
  renderError: (context, out) => (context.body = out),
  ttl: { AccessToken: DAY, IdToken: DAY },
  features: {
    devInteractions: { enabled: false },
    registration: { enabled: true },
    resourceIndicators: {
      getResourceServerInfo: (_, audience) => ({ audience, scope: "email profile", accessTokenFormat: "jwt" }),
    },
  },
});

async function interact(request, response) {
  const { params } = await provider.interactionDetails(request, response);
  if (request.method === "GET") {
    response.setHeader("content-type", "text/html");
    return response.end('<form method="post"><input name="account" aria-label="Account"></form>');
  }
  const accountId = accounts[new URLSearchParams(await text(request)).get("account")]?.sub;
  if (!accountId) return provider.interactionFinished(request, response, { error: "access_denied" });
  const grant = new provider.Grant({ accountId, clientId: params.client_id });
  grant.addOIDCScope(params.scope);
  if (params.resource) grant.addResourceScope(params.resource, params.scope);
  const result = { login: { accountId }, consent: { grantId: await grant.save() } };
  return provider.interactionFinished(request, response, result);
}

let keyRequests = 0;
const serve = provider.callback();
http
  .createServer((request, response) => {
    if (request.url === "/jwks") keyRequests += 1;
    if (request.url === "/key-requests") return response.end(String(keyRequests));
    return (request.url.startsWith("/interaction/") ? interact : serve)(request, response);
  })
  .listen(port, "127.0.0.1");
