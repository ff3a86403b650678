// An OpenID provider for two example users, who have no passwords. It forgets everything when it stops.
//
//   node provider.mjs ISSUER_URL ENDPOINT...

import { generateKeyPairSync, randomUUID } from "node:crypto";
import Provider, { errors } from "oidc-provider";

const [issuer, ...endpoints] = process.argv.slice(2);

const SCOPES = ["files:read", "files:write", "git:read", "git:write"];
const SCOPES_OF_USER = new Map([
  ["ann", SCOPES],
  ["bob", ["files:read", "git:read"]],
]);
const HOUR = 3600;
const DAY = 24 * HOUR;

const signingKey = generateKeyPairSync("rsa", { modulusLength: 2048 }).privateKey.export({ format: "jwk" });

const provider = new Provider(issuer, {
  jwks: { keys: [signingKey] },
  cookies: { keys: [randomUUID()] },
  scopes: ["openid", "offline_access", ...SCOPES],
  ttl: { AccessToken: HOUR, IdToken: HOUR, Interaction: HOUR, Grant: DAY, RefreshToken: DAY, Session: DAY },
  findAccount: (_, id) => ({ accountId: id, claims: () => ({ sub: id }) }),
  renderError(ctx, told) {
    ctx.body = told;
  },
  features: {
    devInteractions: { enabled: false },
    registration: { enabled: true }, // an MCP client registers itself
    resourceIndicators: { getResourceServerInfo },
  },
});

// The gateway takes only tokens that are JWTs, with its own endpoint as their audience.
function getResourceServerInfo(_, resource) {
  if (!endpoints.includes(resource)) throw new errors.InvalidTarget();
  return { audience: resource, scope: SCOPES.join(" "), accessTokenFormat: "jwt" };
}

// The sign-in page. A user gets their own scopes, whatever the client asked for.
provider.use(async (ctx, next) => {
  if (!ctx.path.startsWith("/interaction/")) return next();
  const accountId = ctx.query.user;
  if (!SCOPES_OF_USER.has(accountId)) {
    const links = [...SCOPES_OF_USER.keys()].map((user) => `<a href="?user=${user}">${user}</a>`);
    ctx.body = `<!doctype html><title>Sign in</title><p>Sign in as ${links.join(" or ")}.`;
    return;
  }
  const { params } = await provider.interactionDetails(ctx.req, ctx.res);
  const held = SCOPES_OF_USER.get(accountId);
  const grant = new provider.Grant({ accountId, clientId: params.client_id });
  grant.addOIDCScope(["openid", "offline_access", ...held]);
  for (const endpoint of endpoints) grant.addResourceScope(endpoint, held);
  for (const scope of SCOPES.filter((scope) => !held.includes(scope))) {
    grant.rejectOIDCScope(scope);
    for (const endpoint of endpoints) grant.rejectResourceScope(endpoint, scope);
  }
  const result = { login: { accountId }, consent: { grantId: await grant.save() } };
  ctx.redirect(await provider.interactionResult(ctx.req, ctx.res, result));
});

const { hostname, port } = new URL(issuer);
provider.listen(Number(port), hostname, () => console.log(`The OpenID provider is at ${issuer}.`));
