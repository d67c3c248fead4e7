// Makes `fetch` use the sandbox's proxy, in a Node that is too old for NODE_USE_ENV_PROXY.
// Node shares its dispatcher under this name with any undici that is installed.
const DISPATCHER = Symbol.for("undici.globalDispatcher.1");

function connect({ protocol, hostname, port }, done) {
  const [http, net, tls] = ["node:http", "node:net", "node:tls"].map(require);
  const host = hostname.replace(/^\[|\]$/g, "");
  const isSecure = protocol === "https:";
  port = Number(port) || (isSecure ? 443 : 80);

  function use(socket) {
    const servername = net.isIP(host) ? undefined : host;
    const ready = isSecure ? tls.connect({ socket, host, servername }) : socket;
    ready.setNoDelay(true).once("error", done);
    const finish = () => done(null, ready.off("error", done));
    if (isSecure) ready.once("secureConnect", finish);
    else finish();
  }

  if ((process.env.NO_PROXY ?? "").split(",").includes(host)) {
    const socket = net.connect(port, host, () => use(socket.off("error", done)));
    socket.once("error", done);
    return;
  }
  const path = `${net.isIPv6(host) ? `[${host}]` : host}:${port}`;
  http
    .request(process.env.HTTPS_PROXY, { method: "CONNECT", path, agent: false })
    .once("error", done)
    .once("connect", (reply, socket) => {
      if (reply.statusCode === 200) return use(socket);
      socket.destroy();
      done(new Error(reply.statusMessage));
    })
    .end();
}

if (!process.allowedNodeEnvironmentFlags.has("--use-env-proxy") && globalThis.fetch) {
  const { fetch } = globalThis;
  let isSetUp = false;
  // Loading `fetch` takes a while, so that waits for its first use.
  globalThis.fetch = (...values) => {
    if (!isSetUp && process.env.HTTPS_PROXY) {
      new Headers();
      const Agent = globalThis[DISPATCHER].constructor;
      // Any other kind is the program's own choice.
      if (Agent.name === "Agent") globalThis[DISPATCHER] = new Agent({ connect });
      isSetUp = true;
    }
    return fetch(...values);
  };
}
