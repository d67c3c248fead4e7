// Starts a cell as a task over HTTP, disconnects, and fetches the result on a new connection.
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StreamableHTTPClientTransport } from "@modelcontextprotocol/sdk/client/streamableHttp.js";
import { CallToolResultSchema } from "@modelcontextprotocol/sdk/types.js";

const { url, token, content } = JSON.parse(process.argv[1]);

async function connect() {
  const client = new Client({ name: "test", version: "1" });
  const requestInit = { headers: { Authorization: `Bearer ${token}` } };
  await client.connect(new StreamableHTTPClientTransport(new URL(url), { requestInit }));
  await client.listTools();
  return client;
}

const first = await connect();
const call = async (name, args) => (await first.callTool({ name, arguments: args })).structuredContent;
const { sessionId } = (await call("notebook_create", { title: "Later", language: "python" })).session;
const cellId = (await call("cell_create", { sessionId, type: "code", content })).cell.id;
const stream = first.experimental.tasks.callToolStream(
  { name: "cell_execute", arguments: { sessionId, cellId, timeout: 120 } },
  CallToolResultSchema,
  { task: { ttl: 60_000 } },
);
const { task: created } = (await stream.next()).value;
await first.close();

const second = await connect();
const { tasks } = second.experimental;
const result = await tasks.getTaskResult(created.taskId, CallToolResultSchema, { timeout: 180_000 });
const listed = (await tasks.listTasks()).tasks;
await second.close();
console.log(JSON.stringify({ created, result, listed }));
