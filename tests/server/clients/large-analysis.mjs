// Uploads a CSV, analyses it for longer than the client's timeout, and downloads what that made.
import { createReadStream, createWriteStream } from "node:fs";
import { join } from "node:path";
import { pipeline } from "node:stream/promises";
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StreamableHTTPClientTransport } from "@modelcontextprotocol/sdk/client/streamableHttp.js";

const { url, token, folder, content } = JSON.parse(process.argv[1]);
const headers = { Authorization: `Bearer ${token}` };
const client = new Client({ name: "test", version: "1" });
await client.connect(new StreamableHTTPClientTransport(new URL(`${url}/mcp`), { requestInit: { headers } }));
await client.listTools();

async function call(name, args) {
  const result = await client.callTool({ name, arguments: args });
  if (result.isError) throw new Error(result.content[0].text);
  return { ...result.structuredContent, images: result.content.filter(({ type }) => type === "image").length };
}

const { sessionId } = (await call("notebook_create", { title: "Sales", language: "python" })).session;

async function transfer(path, options) {
  const response = await fetch(`${url}/notebooks/${sessionId}/files/${path}`, { headers, ...options });
  if (!response.ok) throw new Error(await response.text());
  return response;
}

const body = createReadStream(join(folder, "sales.csv"));
const uploaded = await (await transfer("sales.csv", { method: "PUT", body, duplex: "half" })).json();

let install = await call("deps_install", { sessionId, packages: ["openpyxl"] });
while (install.state === "running") install = await call("code_result", { executionId: install.executionId });

const answers = [await call("cell_create", { sessionId, type: "code", content, run: true, timeout: 400 })];
const cellId = answers[0].cell.id;
while (answers.at(-1).state === "running") answers.push(await call("cell_output", { sessionId, cellId }));

for (const { path } of answers.at(-1).files ?? []) {
  await pipeline((await transfer(path)).body, createWriteStream(join(folder, path)));
}
await client.close();
console.log(JSON.stringify({ uploaded, answers }));
